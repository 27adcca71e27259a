"""Which ops on INT64 tensors would give the same results on INT32 ones.

A tensor can be narrowed if its values fit. It can also be if only its low 32 bits matter: those of
a sum or a product depend on no others, and a valid index has no others.
"""

from collections.abc import Iterator, Mapping

from tflite_tac.analysis.ranges import ANY_VALUE, Range, Ranges, type_range
from tflite_tac.graph import Op, Subgraph, Tensor
from tflite_tac.graph.facts import is_pure
from tflite_tac.graph.ops import COMPARISONS, MOVERS, group

INT32 = type_range("INT32")
LOOKUPS = group("GATHER GATHER_ND EMBEDDING_LOOKUP")

WRAPPING: dict[str, slice] = {
    **MOVERS,
    **dict.fromkeys(("ADD", "SUB", "MUL", "NEG"), slice(None)),
    **dict.fromkeys(("SUM", "CUMSUM"), slice(0, 1)),
}
"""Ops whose results' low bits follow from the low bits of these inputs."""
_EXACT = group(
    COMPARISONS,
    "CAST MAXIMUM MINIMUM FLOOR_MOD FLOOR_DIV ABS SIGN RANGE REDUCE_MAX REDUCE_MIN TOPK_V2",
    "ARG_MAX ARG_MIN SHAPE ONE_HOT",
)


def is_long(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype == "INT64" and not tensor.is_quantized


def long_ranges(subgraph: Subgraph, assumed: Mapping[Tensor, Range]) -> dict[Tensor, Range]:
    """The range of each INT64 tensor, if those in `assumed` keep to theirs."""
    ranges = Ranges(subgraph.producer, assumed)
    return {tensor: ranges.of(tensor) for tensor in subgraph.tensors if is_long(tensor)}


def narrowable(subgraph: Subgraph, ranges: Mapping[Tensor, Range]) -> set[int]:
    """The positions of the ops whose INT64 tensors can all become INT32."""
    needed_whole: set[Tensor | None] = set(subgraph.outputs)
    found = set()
    for position, op in reversed(list(enumerate(subgraph.ops))):
        if not any(map(is_long, op.tensors)):
            continue
        if not op.has_operands:
            needed_whole.update(op.inputs)
            continue
        whole = _read_whole(op)
        wraps = op.type in WRAPPING and not op.activation
        results = [t for t in op.outputs if not wraps or t in needed_whole]
        fits = all(INT32.holds(ranges[t]) for t in whole + results if t in ranges)
        if fits and (wraps or op.type in _EXACT) and is_pure(op):
            found.add(position)
        needed_whole.update(whole if position in found else op.inputs)
    return found


def _read_whole(op: Op) -> list[Tensor]:
    """The inputs of which more than the low 32 bits matter."""
    if op.type in LOOKUPS or (op.type == "CAST" and op.outputs[0].dtype == "INT32"):
        return []
    every = range(len(op.inputs))
    low = every[WRAPPING[op.type]] if op.type in WRAPPING and not op.activation else ()
    return [tensor for at, tensor in enumerate(op.inputs) if tensor and at not in low]


def casts_of_floats(subgraph: Subgraph) -> list[Tensor]:
    """The INT64 tensors that a CAST makes of floats."""
    return [
        op.outputs[0]
        for op in subgraph.ops
        if op.type == "CAST"
        and op.has_operands
        and is_long(op.outputs[0])
        and op.present_inputs[0].dtype.startswith("FLOAT")
    ]


def index_sources(subgraph: Subgraph) -> set[Tensor | None]:
    """The integer tensors that some lookup's indices are computed from."""
    found: set[Tensor | None] = set()
    for op in reversed(subgraph.ops):
        if op.type in LOOKUPS:
            found.add(op.operand("indices"))
        if not found.isdisjoint(op.outputs):
            found.update(t for t in op.present_inputs if type_range(t.dtype) != ANY_VALUE)
    return found


def index_limits(subgraph: Subgraph, tensor: Tensor) -> Iterator[int]:
    """The size of each table that this tensor's values index, wherever they are carried."""
    seen, waiting = {tensor}, [tensor]
    while waiting:
        current = waiting.pop()
        for op in subgraph.consumers(current):
            if (limit := _index_limit(op, current)) is not None:
                yield max(limit, 1)
            elif op.type == "CAST" or op.type in MOVERS:
                waiting += [output for output in op.outputs if output not in seen]
                seen.update(op.outputs)


def _index_limit(op: Op, indices: Tensor) -> int | None:
    first, second = op.input(0), op.input(1)
    if first is None or second is None:
        return None
    if indices is second and op.type == "GATHER":
        axis = op.options.get("axis", 0)
        return first.shape[axis] if -first.rank <= axis < first.rank else None
    if indices is second and op.type == "GATHER_ND" and indices.shape:
        return min(first.shape[: indices.shape[-1]], default=None)
    if indices is first and op.type == "EMBEDDING_LOOKUP":
        return min(second.shape[:1], default=None)
    if indices is first and op.type == "ONE_HOT":
        return min(second.ints() or (), default=None)
    if indices is op.input(2) and op.type == "DYNAMIC_UPDATE_SLICE":
        # The kernel clamps each start, so the roomiest axis sets the limit.
        room = (whole - part + 1 for whole, part in zip(first.shape, second.shape, strict=False))
        return max(room, default=None)
    return None
