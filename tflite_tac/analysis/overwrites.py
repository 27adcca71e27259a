"""Where LiteRT's memory planner lets an op on the CPU overwrite a tensor that is still needed.

RESHAPE shares its input's memory, and arithmetic overwrites an input that has no other reader. The
planner counts the readers of that input and of the memory's first owner, but not of the tensors in
between. So in ADD, RESHAPE, MUL, a second reader of the ADD's result may get the MUL's.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from tflite_tac.graph import Op, Subgraph, Tensor
from tflite_tac.graph.ops import RESHAPES

VIEWS = RESHAPES | {"BITCAST"}
# How many of an op's first inputs it may overwrite.
_IN_PLACE = {"ADD": 2, "SUB": 2, "MUL": 2, "DIV": 2, "SOFTMAX": 1, "DYNAMIC_UPDATE_SLICE": 1}


def overwritten(
    ops: Sequence[Op], ends: Subgraph, is_planned: Callable[[int], bool] = lambda position: True
) -> dict[Op, dict[Tensor, Tensor]]:
    """The inputs that each op may overwrite, each with a tensor in that memory that others read.

    Delegates reorder ops, so a reader that comes earlier in the file counts too. An op for which
    `is_planned` is false runs in a delegate, which has memory of its own.
    """
    readers = Counter(tensor for op in ops for tensor in op.inputs)
    own_memory = {*ends.inputs, *ends.outputs}
    borrowers: set[Tensor] = set()
    contested: dict[Tensor, Tensor] = {}
    found = {}
    for position, op in enumerate(ops):
        count = 1 if op.type in VIEWS else _IN_PLACE.get(op.type)
        if not count or not op.outputs or op.outputs[0] in own_memory or not is_planned(position):
            continue
        output = op.outputs[0]
        lenders = [t for t in op.inputs[:count] if t and not t.is_constant and t not in own_memory]
        if op.type not in VIEWS:
            lenders = [t for t in lenders if readers[t] == 1 and _may_be_as_large(t, output)]
            if views := {tensor: contested[tensor] for tensor in lenders if tensor in contested}:
                found[op] = views
        elif lenders and lenders[0] in contested:
            contested[output] = contested[lenders[0]]
        elif lenders and lenders[0] in borrowers and readers[lenders[0]] > 1:
            contested[output] = lenders[0]
        if lenders:
            borrowers.add(output)
    return found


def _may_be_as_large(tensor: Tensor, output: Tensor) -> bool:
    return tensor.nbytes == output.nbytes or tensor.is_resizable or output.is_resizable
