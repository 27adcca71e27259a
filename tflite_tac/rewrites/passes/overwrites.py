"""Keep rewritten graphs clear of a fault in LiteRT's memory planner.

RESHAPE shares its input's memory, and arithmetic overwrites an input that has no other reader. The
planner counts the readers of that input and of the memory's first owner, but not of the tensors in
between. So in ADD, RESHAPE, MUL, a second reader of the ADD's result may get the MUL's.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tflite_tac.analysis.unknown import Unknown
from tflite_tac.graph import Op, Subgraph, Tensor
from tflite_tac.graph.ops import RESHAPES
from tflite_tac.rewrites.builder import Builder, Declined
from tflite_tac.rewrites.emit.basics import copied

_VIEWS = RESHAPES | {"BITCAST"}
# How many of an op's first inputs it may overwrite.
_IN_PLACE = {"ADD": 2, "SUB": 2, "MUL": 2, "DIV": 2, "SOFTMAX": 1, "DYNAMIC_UPDATE_SLICE": 1}


def without_overwrites(old: Subgraph, ops: list[tuple[int, Op]]) -> list[tuple[int, Op]]:
    """The new ops, each with its old position, and a copy wherever they newly meet the fault."""
    exposed = _overwritten([op for _, op in ops], old)
    known = {op.outputs for op in _overwritten(old.ops, old)} if exposed else set()
    result = []
    for position, op in ops:
        if op in exposed and op.outputs not in known:
            result += [(position, new) for new in _on_copies(op, exposed[op])]
        else:
            result.append((position, op))
    return result


def _on_copies(op: Op, views: list[Tensor]) -> list[Op]:
    build = Builder(f"{op.name[-200:]}/copy", lambda *_: None, allow_lossy=False)
    with suppress(Declined, Unknown):
        copies = {view: copied(build, view) for view in views}
        inputs = tuple(tensor and copies.get(tensor, tensor) for tensor in op.inputs)
        return [*build.ops, replace(op, inputs=inputs)]
    return [op]


def _overwritten(ops: Sequence[Op], ends: Subgraph) -> dict[Op, list[Tensor]]:
    """The inputs whose memory each op may overwrite though another op needs it.

    Delegates reorder ops, so a reader that comes earlier in the file counts too.
    """
    readers = Counter(tensor for op in ops for tensor in op.inputs)
    own_memory = {*ends.inputs, *ends.outputs}
    borrowers: set[Tensor] = set()
    contested: set[Tensor] = set()
    found = {}
    for op in ops:
        count = 1 if op.type in _VIEWS else _IN_PLACE.get(op.type)
        if not count or not op.outputs or op.outputs[0] in own_memory:
            continue
        output = op.outputs[0]
        lenders = [t for t in op.inputs[:count] if t and not t.is_constant and t not in own_memory]
        if op.type not in _VIEWS:
            lenders = [t for t in lenders if readers[t] == 1 and _may_be_as_large(t, output)]
            if views := [tensor for tensor in lenders if tensor in contested]:
                found[op] = views
        elif any(t in contested or (t in borrowers and readers[t] > 1) for t in lenders):
            contested.add(output)
        if lenders:
            borrowers.add(output)
    return found


def _may_be_as_large(tensor: Tensor, output: Tensor) -> bool:
    return tensor.nbytes == output.nbytes or tensor.is_resizable or output.is_resizable
