"""The shapes of an op's outputs, from the shapes and values of its inputs."""

import math

import numpy as np

from tflite_tac.limits import MAX_RANK, MAX_TENSOR_ELEMENTS
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import normal_axis
from tflite_tac.rewrites.inference.call import Call, Shape, registrar
from tflite_tac.rewrites.inference.indexing import indexed_shape
from tflite_tac.rewrites.inference.layer_shapes import LAYER_SHAPES, exactly
from tflite_tac.rewrites.op_families import BROADCASTING, PADS, REDUCTIONS, SLICES, UNARY, family

SHAPES = dict(LAYER_SHAPES)
_shape_of = registrar(SHAPES)

_SHAPE_KEEPING = family(
    """SOFTMAX LOG_SOFTMAX L2_NORMALIZATION LOCAL_RESPONSE_NORMALIZATION CUMSUM REVERSE_V2 DENSIFY
    REVERSE_SEQUENCE ZEROS_LIKE DYNAMIC_UPDATE_SLICE MATRIX_SET_DIAG BUCKETIZE"""
)


def output_shapes(call: Call) -> list[Shape]:
    """Raises Declined unless they follow from what is known, and the op is well formed."""
    if call.op.type not in SHAPES:
        raise Declined(f"the shapes of {call.op.label} can't be worked out")
    try:
        found = SHAPES[call.op.type](call)
    except (ArithmeticError, LookupError, ValueError, TypeError) as error:
        raise Declined(f"the op is malformed ({error})") from error
    shapes = found if isinstance(found, list) else [found]
    if len(shapes) != len(call.op.outputs) or not all(map(_is_possible, shapes)):
        raise Declined("its outputs have no possible shape")
    return shapes


def _is_possible(shape: Shape) -> bool:
    in_range = len(shape) <= MAX_RANK and all(0 <= size < 2**31 for size in shape)
    return in_range and math.prod(shape) <= MAX_TENSOR_ELEMENTS


@_shape_of(UNARY | _SHAPE_KEEPING)
def _same(call: Call) -> Shape:
    return call.shape()


@_shape_of(BROADCASTING)
def _broadcast(call: Call) -> Shape:
    return np.broadcast_shapes(*call.all_shapes())


@_shape_of("SELECT")
def _select(call: Call) -> Shape:
    return max(call.shape(1), call.shape(2), key=len)


@_shape_of("SHAPE")
def _shape(call: Call) -> Shape:
    return (len(call.shape()),)


@_shape_of("RANK HASHTABLE_SIZE")
def _scalar(call: Call) -> Shape:
    return () if call.op.type == "RANK" else (1,)


@_shape_of("FILL TRANSPOSE_CONV CONV_3D_TRANSPOSE RANDOM_UNIFORM RANDOM_STANDARD_NORMAL")
def _given_first(call: Call) -> Shape:
    return call.ints(0)


@_shape_of("BROADCAST_TO SPARSE_TO_DENSE")
def _given_second(call: Call) -> Shape:
    return call.ints(1)


@_shape_of("SCATTER_ND")
def _given_third(call: Call) -> Shape:
    return call.ints(2)


@_shape_of("BROADCAST_ARGS")
def _broadcast_args(call: Call) -> Shape:
    return max(call.all_shapes())


@_shape_of("RANGE")
def _range(call: Call) -> Shape:
    start, limit, delta = (value.reshape(())[()] for value in call.all_values())
    if isinstance(start, np.integer):
        start, limit, delta = int(start), int(limit), int(delta)
    if not delta or (limit != start and (limit > start) != (delta > 0)):
        raise Declined("its step does not lead to its limit")
    if isinstance(start, int):
        return (len(range(start, limit, delta)),)
    with np.errstate(all="raise"):
        return (math.ceil(abs((limit - start) / delta)),)


@_shape_of("RESHAPE")
def _reshape(call: Call) -> Shape:
    operand = call.op.input(1)
    # The kernel reads the options unless the operand is a vector.
    if operand and operand.dtype == "INT32" and len(call.shape(1)) == 1:
        wanted = call.ints(1)
    else:
        wanted = tuple(call.option("new_shape", None) or ())
        wanted = () if wanted == (0,) else wanted
    count = math.prod(call.shape())
    rest = exactly(count, abs(math.prod(wanted))) if -1 in wanted else 1
    shape = tuple(rest if size == -1 else size for size in wanted)
    if math.prod(shape) != count or wanted.count(-1) > 1:
        raise Declined(f"shape {list(call.shape())} does not fit {list(wanted)}")
    return shape


@_shape_of("SQUEEZE")
def _squeeze(call: Call) -> Shape:
    shape = call.shape()
    named = {normal_axis(axis, len(shape)) for axis in call.option("squeeze_dims", None) or ()}
    return tuple(n for axis, n in enumerate(shape) if n != 1 or (named and axis not in named))


@_shape_of("EXPAND_DIMS")
def _expand_dims(call: Call) -> Shape:
    (axis,) = call.axes(1, len(call.shape()) + 1)
    return _spliced(call.shape(), axis, 0, 1)


@_shape_of("TRANSPOSE")
def _transpose(call: Call) -> Shape:
    return tuple(call.shape()[axis] for axis in call.ints(1))


@_shape_of(SLICES)
def _slice(call: Call) -> Shape:
    return indexed_shape(call.shape(), call.index())


@_shape_of(PADS)
def _pad(call: Call) -> Shape:
    return tuple(size + sum(pad) for size, pad in zip(call.shape(), call.pairs(1), strict=True))


@_shape_of("TILE")
def _tile(call: Call) -> Shape:
    return tuple(size * times for size, times in zip(call.shape(), call.ints(1), strict=True))


@_shape_of("CONCATENATION")
def _concatenation(call: Call) -> Shape:
    axis = call.axis(len(call.shape()))
    return _spliced(call.shape(), axis, 1, sum(shape[axis] for shape in call.all_shapes()))


@_shape_of("PACK")
def _pack(call: Call) -> Shape:
    return _spliced(call.shape(), call.axis(len(call.shape()) + 1), 0, len(call.shapes))


@_shape_of("UNPACK")
def _unpack(call: Call) -> list[Shape]:
    return [_spliced(call.shape(), call.axis(len(call.shape())), 1)] * len(call.op.outputs)


@_shape_of("SPLIT")
def _split(call: Call) -> list[Shape]:
    shape, count = call.shape(1), len(call.op.outputs)
    (axis,) = call.axes(0, len(shape))
    return [_spliced(shape, axis, 1, exactly(shape[axis], count))] * count


@_shape_of("SPLIT_V")
def _split_v(call: Call) -> list[Shape]:
    shape, sizes = call.shape(), call.ints(1)
    (axis,) = call.axes(2, len(shape))
    rest = shape[axis] - sum(size for size in sizes if size != -1)
    return [_spliced(shape, axis, 1, rest if size == -1 else size) for size in sizes]


@_shape_of("GATHER")
def _gather(call: Call) -> Shape:
    table, indices = call.all_shapes()
    return _spliced(table, call.axis(len(table)), 1, *indices[call.option("batch_dims") :])


@_shape_of("GATHER_ND")
def _gather_nd(call: Call) -> Shape:
    table, indices = call.all_shapes()
    return indices[:-1] + table[indices[-1] :]


@_shape_of("EMBEDDING_LOOKUP")
def _lookup(call: Call) -> Shape:
    (count,) = call.shape()
    return count, *call.shape(1)[1:]


@_shape_of("HASHTABLE_FIND")
def _find(call: Call) -> Shape:
    return call.shape(1)


@_shape_of("ONE_HOT")
def _one_hot(call: Call) -> Shape:
    (depth,) = call.ints(1)
    return _spliced(call.shape(), call.axis(len(call.shape()) + 1), 0, depth)


@_shape_of(REDUCTIONS | {"ARG_MAX", "ARG_MIN"})
def _reduction(call: Call) -> Shape:
    shape = call.shape()
    axes = call.axes(1, len(shape)) if shape else ()
    if call.option("keep_dims"):
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


@_shape_of("TOPK_V2")
def _top_k(call: Call) -> list[Shape]:
    (count,) = call.ints(1)
    return [(*call.shape()[:-1], count)] * 2


def _spliced(shape: Shape, axis: int, dropped: int, *sizes: int) -> Shape:
    return *shape[:axis], *sizes, *shape[axis + dropped :]
