"""The subgraphs and calls that `--enforce-plan` adds to a model, and how to know them again.

A stock runtime gives each subgraph a GPU partition of its own, and keeps every delegate out of a
subgraph whose name begins `VALIDATION:`. A call is an IF with one subgraph for both branches.
"""

from collections import Counter

from tflite_tac.graph import Model, Op, Subgraph, Tensor, constant
from tflite_tac.graph.builtin import options_for
from tflite_tac.graph.ops import LAYERS, MATH_FUNCTIONS, POOLS, RELUS, SLICES, group
from tflite_tac.hardware.device import Device
from tflite_tac.hardware.litert.common.terms import VALIDATION_PREFIX

_ADDED = "tac/"
CPU_ONLY = VALIDATION_PREFIX + _ADDED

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


def steered_subgraphs(model: Model) -> set[int]:
    """Those that a plan has added or renamed. Inlining one would undo the plan."""
    names = (subgraph.name for subgraph in model.subgraphs)
    return {index for index, name in enumerate(names) if name.startswith((_ADDED, CPU_ONLY))}


def partition_calls(model: Model) -> dict[int, dict[int, int]]:
    """For each subgraph that has such calls, the subgraph that is called at each position."""
    added = steered_subgraphs(model).difference(model.entry_subgraphs)
    if not added:
        return {}
    uses = Counter(index for s in model.subgraphs for op in s.ops for index in op.called_subgraphs)
    found: dict[int, dict[int, int]] = {}
    for index, subgraph in enumerate(model.subgraphs):
        for position, op in enumerate(subgraph.ops if model.callees[index] & added else ()):
            if op.type == "IF" and (condition := op.input(0)) and condition.is_constant:
                callee, *others = op.called_subgraphs or (index,)
                if callee in added and others == [callee] and uses[callee] == 2:
                    found.setdefault(index, {})[position] = callee
    return found


def call_count(model: Model) -> int:
    return sum(map(len, partition_calls(model).values()))


def unlogged_cpu_ops(model: Model) -> int:
    """What to add to the accelerator's count of CPU ops. It counts calls, and never sees a
    CPU-only subgraph."""
    hidden = sum(len(subgraph.ops) for subgraph in model.subgraphs if is_cpu_only(subgraph))
    return hidden - call_count(model)
