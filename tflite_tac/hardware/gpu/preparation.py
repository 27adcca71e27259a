"""What the CPU kernels work out while they are prepared, which happens before any delegate."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from tflite_tac.graph import Op, Subgraph, Tensor

_REDUCTIONS = "SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ALL REDUCE_ANY"
_MAX_FOLDED_REDUCTION = 8

# These compute their result at once when every input is known.
_FOLDING = frozenset(
    {"RESHAPE", "STRIDED_SLICE", "GATHER", "CONCATENATION", "MUL", "TILE", "RANGE"}
    | {"BROADCAST_ARGS", *_REDUCTIONS.split()}
)

# Ops, and the positions of the inputs whose values set the size of their outputs.
_SIZE_INPUTS = {
    op: positions
    for ops, positions in {
        "FILL SPLIT TRANSPOSE_CONV CONV_3D_TRANSPOSE RANDOM_UNIFORM RANDOM_STANDARD_NORMAL": (0,),
        f"RESHAPE TRANSPOSE TILE PAD PADV2 MIRROR_PAD EXPAND_DIMS BROADCAST_TO {_REDUCTIONS}": (1,),
        "MEAN ARG_MAX ARG_MIN TOPK_V2 ONE_HOT RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": (1,),
        "RFFT2D SPARSE_TO_DENSE MULTINOMIAL": (1,),
        "SCATTER_ND NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5": (2,),
        "SLICE SPLIT_V SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": (1, 2),
        "UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX": (1, 2),
        "UNSORTED_SEGMENT_MIN DILATE": (1, 2),
        "STRIDED_SLICE": (1, 2, 3),
        "WHERE": (0,),
        "SEGMENT_SUM": (0, 1),
        "RANGE": (0, 1, 2),
    }.items()
    for op in ops.split()
}
# These do not settle for a value that was computed while preparing.
_NEEDS_STORED_SIZE = frozenset({"TRANSPOSE_CONV"})
_ALWAYS_DYNAMIC = frozenset({"UNIQUE", "SKIP_GRAM", "EMBEDDING_LOOKUP_SPARSE"})


@dataclass(frozen=True)
class Preparation:
    known: set[Tensor] = field(default_factory=set)
    """Tensors that are computed once, at load time. A delegate still counts them as runtime."""
    causes: dict[int, str] = field(default_factory=dict)
    """The ops that make a tensor dynamic, so that its size depends on the data, and why."""


_PREPARED: WeakKeyDictionary[Subgraph, Preparation] = WeakKeyDictionary()


def prepared(subgraph: Subgraph) -> Preparation:
    if subgraph not in _PREPARED:
        _PREPARED[subgraph] = _prepare(subgraph)
    return _PREPARED[subgraph]


def is_stored(operand: Tensor) -> bool:
    """Whether it is constant. An empty one, such as the shape of a scalar, has no bytes to show."""
    return operand.is_constant or operand.shape == (0,)


def _prepare(subgraph: Subgraph) -> Preparation:
    result = Preparation()
    for index, op in enumerate(subgraph.ops):
        if cause := _why_dynamic(op, result.known):
            result.causes[index] = cause
        elif _folds(op, result.known):
            result.known.update(op.outputs)
    return result


def _folds(op: Op, known: set[Tensor]) -> bool:
    if op.type not in _FOLDING:
        return op.type in ("SHAPE", "RANK")
    for tensor in op.inputs:
        if tensor is not None and not is_stored(tensor) and tensor not in known:
            return False
    is_reduction = op.type in _REDUCTIONS.split()
    return not is_reduction or all(t.elements <= _MAX_FOLDED_REDUCTION for t in op.outputs)


def _why_dynamic(op: Op, known: set[Tensor]) -> str | None:
    for output in op.outputs:
        if output.dtype == "STRING":
            return "its output is a STRING"
    if op.type in _ALWAYS_DYNAMIC:
        return "the size of its output depends on the data"
    if op.type == "READ_VARIABLE" and op.outputs and not op.outputs[0].shape:
        return "it reads a variable that has no declared shape"
    if op.type == "SLICE" and op.outputs and op.outputs[0].shape and not op.outputs[0].is_resizable:
        return None  # The kernel trusts a shape that is declared in full.
    for position in _SIZE_INPUTS.get(op.type, ()):
        size = op.input(position)
        is_known = size in known and op.type not in _NEEDS_STORED_SIZE
        if size is not None and not is_stored(size) and not is_known:
            return f"the size of its output depends on {size.name!r}, which is computed at run time"
    source = op.input(0)
    if op.type in ("SLICE", "TOPK_V2") and source and source.is_resizable:
        return "its input has a resizable dimension"
    return None
