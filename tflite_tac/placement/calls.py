"""The subgraphs and calls that `--enforce-plan` adds to a model, and how to know them again.

A stock runtime gives each subgraph a GPU partition of its own, and keeps every delegate out of a
subgraph whose name begins `VALIDATION:`. A call is an IF with one subgraph for both branches.
"""

from collections import Counter

from tflite_tac.graph import Model, Op, Subgraph, Tensor, constant
from tflite_tac.graph.builtin import options_for
from tflite_tac.hardware.litert.common.terms import VALIDATION_PREFIX

_ADDED = "tac/"
CPU_ONLY = VALIDATION_PREFIX + _ADDED


def partition_name(caller: str, number: int, *, cpu_only: bool) -> str:
    return f"{CPU_ONLY if cpu_only else _ADDED}{caller}/{number}"


def is_cpu_only(subgraph: Subgraph) -> bool:
    """Whether a plan has shut delegates out of it, XNNPACK included."""
    return subgraph.name.startswith(CPU_ONLY)


def call(index: int, inputs: list[Tensor], outputs: list[Tensor]) -> Op:
    always = constant([True], "BOOL", f"{_ADDED}call_{index}")
    options = options_for("IF", then_subgraph_index=index, else_subgraph_index=index)
    return Op("IF", (always, *inputs), tuple(outputs), options)


def partition_calls(model: Model) -> dict[int, dict[int, int]]:
    """For each subgraph that has such calls, the subgraph that is called at each position."""
    added = {
        index
        for index, subgraph in enumerate(model.subgraphs)
        if subgraph.name.startswith((_ADDED, CPU_ONLY)) and index not in model.entry_subgraphs
    }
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
