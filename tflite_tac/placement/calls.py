"""The subgraphs and calls that `--enforce-plan` adds to a model, and how to know them again.

A stock runtime gives each subgraph a GPU partition of its own, and keeps every delegate out of a
subgraph whose name begins `VALIDATION:`. A call is an IF with one subgraph for both branches.
What a compiler plugin must not take is called by LiteRT's composite `odml.cpu_call` instead.
"""

from collections import Counter
from dataclasses import replace

from tflite_tac.graph import Model, Op, Subgraph, Tensor, constant
from tflite_tac.graph.builtin import options_for
from tflite_tac.graph.facts import is_cpu_call, shielded_subgraphs
from tflite_tac.graph.ops import CPU_CALL, LAYERS, MATH_FUNCTIONS, POOLS, RELUS, SLICES, group
from tflite_tac.hardware.device import Device
from tflite_tac.hardware.litert.common.terms import VALIDATION_PREFIX

_ADDED = "tac/"
CPU_ONLY = VALIDATION_PREFIX + _ADDED
TOKEN = f"{_ADDED}token"

# XNNPACK takes these in most of their forms. Any other op runs on a builtin kernel anyway.
_XNNPACK_OPS = group(
    LAYERS,
    POOLS,
    SLICES,
    RELUS - {"RELU_0_TO_1"},
    MATH_FUNCTIONS - {"LOGICAL_NOT", "SIGN"},
    "ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE PRELU HARD_SWISH SOFTMAX",
    "MEAN SUM REDUCE_MAX REDUCE_MIN QUANTIZE DEQUANTIZE RESIZE_BILINEAR STABLEHLO_COMPOSITE",
    "CONCATENATION SPLIT PAD RESHAPE EXPAND_DIMS TRANSPOSE DEPTH_TO_SPACE SPACE_TO_DEPTH",
)


def slowdown(op: Op, cpu: Device) -> float:
    """How many times slower the op is in a CPU-only subgraph."""
    return cpu.without_xnnpack if op.type in _XNNPACK_OPS else 1.0


def partition_name(caller: str, number: int, *, cpu_only: bool) -> str:
    return f"{CPU_ONLY if cpu_only else _ADDED}{caller}/{number}"


def is_cpu_only(subgraph: Subgraph) -> bool:
    """Whether a plan has shut delegates out of it, XNNPACK included."""
    return subgraph.name.startswith(CPU_ONLY)


def call(index: int, inputs: list[Tensor], outputs: list[Tensor]) -> Op:
    always = constant([True], "BOOL", f"{_ADDED}call_{index}")
    options = options_for("IF", then_subgraph_index=index, else_subgraph_index=index)
    return Op("IF", (always, *inputs), tuple(outputs), options)


def cpu_call(
    index: int, inputs: list[Tensor], outputs: list[Tensor], body: Subgraph
) -> tuple[Op, Subgraph]:
    """The call and its body. A composite must have inputs and outputs, so one that only reads or
    writes state passes a token through."""
    if not (inputs and outputs):
        given = constant([True], "BOOL", TOKEN)
        passed, returned = (replace(given, data=None) for _ in range(2))
        inputs, outputs = [*inputs, given], [*outputs, returned]
        body = replace(body, inputs=(*body.inputs, passed), outputs=(*body.outputs, passed))
    options = options_for("STABLEHLO_COMPOSITE", name=CPU_CALL, decomposition_subgraph_index=index)
    return Op("STABLEHLO_COMPOSITE", tuple(inputs), tuple(outputs), options), body


def arguments(op: Op) -> tuple[Tensor | None, ...]:
    """What either kind of call passes on."""
    return op.inputs if is_cpu_call(op) else op.inputs[1:]


def steered_subgraphs(model: Model) -> set[int]:
    """Those that a plan has added, renamed or shielded. Inlining one would undo the plan."""
    return _named_by_a_plan(model) | shielded_subgraphs(model)


def _named_by_a_plan(model: Model) -> set[int]:
    names = (subgraph.name for subgraph in model.subgraphs)
    return {index for index, name in enumerate(names) if name.startswith((_ADDED, CPU_ONLY))}


def partition_calls(model: Model) -> dict[int, dict[int, int]]:
    """For each subgraph that has such calls, the subgraph that is called at each position."""
    added = _named_by_a_plan(model).difference(model.entry_subgraphs)
    if not added:
        return {}
    uses = Counter(index for s in model.subgraphs for op in s.ops for index in op.called_subgraphs)
    found: dict[int, dict[int, int]] = {}
    for index, subgraph in enumerate(model.subgraphs):
        for position, op in enumerate(subgraph.ops if model.callees[index] & added else ()):
            is_constant = op.type == "IF" and (condition := op.input(0)) and condition.is_constant
            if (is_constant or is_cpu_call(op)) and len({*op.called_subgraphs}) == 1:
                callee = op.called_subgraphs[0]
                if callee in added and uses[callee] == len(op.called_subgraphs):
                    found.setdefault(index, {})[position] = callee
    return found


def call_count(model: Model) -> int:
    return sum(map(len, partition_calls(model).values()))


def unlogged_cpu_ops(model: Model) -> int:
    """What to add to the accelerator's count of CPU ops. It counts calls, and never sees a
    CPU-only subgraph."""
    hidden = sum(len(subgraph.ops) for subgraph in model.subgraphs if is_cpu_only(subgraph))
    return hidden - call_count(model)
