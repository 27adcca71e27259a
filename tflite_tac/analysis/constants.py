"""The values of an op's outputs from constant inputs, and the real values of quantized ones."""

from collections.abc import Callable, Iterable
from functools import reduce
from itertools import accumulate
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_tac.analysis.op_facts import Array, OpFacts, Shape, registrar
from tflite_tac.analysis.quantized import QUANTIZED_KERNELS, logistic, quantized_values
from tflite_tac.analysis.unknown import Unknown
from tflite_tac.graph import Activation, Op, Quantization, Tensor
from tflite_tac.graph.facts import moved
from tflite_tac.graph.op import CLAMPS
from tflite_tac.graph.ops import RESHAPES, SLICES, UNARY
from tflite_tac.graph.tensor import NUMPY_TYPES

Kernel = Callable[[OpFacts, list[Shape]], Array | list[Array]]

COPIERS: dict[str, Kernel] = {}
"""Ops that only copy values, and so work on any type, quantized ones included."""
_COMPUTERS: dict[str, Kernel] = {}
_moves, _computes = registrar(COPIERS), registrar(_COMPUTERS)

# Narrower integers are quantized, or wrap in ways that differ from kernel to kernel.
_ARITHMETIC_TYPES = {"FLOAT32", "INT32", "INT64", "BOOL"}
_CAST_TYPES = _ARITHMETIC_TYPES | {"FLOAT16", "INT8", "UINT8", "INT16"}


def output_values(facts: OpFacts, shapes: list[Shape]) -> list[Array]:
    """`shapes` is what `output_shapes` gave, and the caller has found it small enough.

    Raises Unknown where LiteRT would fail, or its result might depend on the machine.
    """
    op = facts.op
    # On its way to an empty result, numpy may still make a huge one.
    if any(0 in shape and len(shape) > 1 for shape in shapes):
        raise Unknown("its result is empty")
    try:
        with np.errstate(all="raise", under="ignore"):
            if op.type == "QUANTIZE" or (op.type in QUANTIZED_KERNELS and _has_steps(op.outputs)):
                return [quantized_values(facts).reshape(shapes[0])]
            _require_plain_numbers(op)
            found = (COPIERS.get(op.type) or _COMPUTERS[op.type])(facts, shapes)
            arrays = found if isinstance(found, list) else [np.asarray(found)]
            if op.type not in COPIERS:
                arrays = [_narrowed(array, op.outputs[0].dtype) for array in arrays]
            arrays = [_activated(facts, array) for array in arrays]
    except (ArithmeticError, LookupError, ValueError, TypeError) as error:
        raise Unknown(f"its result is not well defined ({error})") from error
    if [array.shape for array in arrays] != shapes:
        raise Unknown("its inputs do not fit each other")
    return arrays


def _require_plain_numbers(op: Op) -> None:
    """Quantized values may be copied, as long as they keep their meaning."""
    if op.type in ("SHAPE", "RANK", "EMBEDDING_LOOKUP"):
        return
    if any(tensor.dtype not in NUMPY_TYPES for tensor in op.outputs):
        raise Unknown("its result is not made of plain numbers")
    if op.type in COPIERS and len({tensor.dtype for tensor in (*moved(op), *op.outputs)}) > 1:
        raise Unknown("its inputs and outputs differ in type")
    if _has_steps(op.tensors):
        data = [*moved(op), *op.outputs] if op.type in COPIERS else []
        if len({tensor.quantization for tensor in data}) != 1:
            raise Unknown("it computes with quantized values")


def _has_steps(tensors: Iterable[Tensor]) -> bool:
    return any(tensor.quantization and tensor.dtype != "FLOAT32" for tensor in tensors)


def _activated(facts: OpFacts, array: Array) -> Array:
    activation = facts.option("fused_activation_function")
    if not activation:
        return array
    # Some integer kernels ignore it.
    if activation not in CLAMPS or array.dtype != np.float32 or facts.op.type in COPIERS:
        raise Unknown("it has a fused activation")
    return np.asarray(np.clip(array, *CLAMPS[activation]))


def _narrowed(array: Array, dtype: str) -> Array:
    wanted = NUMPY_TYPES[dtype]
    if wanted.kind in "iu" and array.size:
        limits = np.iinfo(wanted)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise Unknown(f"a value does not fit {dtype}")
    return array.astype(wanted)


def _wide(facts: OpFacts, position: int = 0) -> Array:
    """As float64 or as int64, in which a result is exact, or rounds to the nearest float32."""
    tensor, array = facts.op.input(position), facts.value(position)
    if tensor is None or tensor.dtype not in _ARITHMETIC_TYPES:
        raise Unknown(f"input {position} is not FLOAT32, INT32, INT64 or BOOL")
    if array.dtype.kind == "b":
        return array
    # Kernels clamp infinities, or don't; and products of larger integers could overflow unseen.
    limit = np.inf if array.dtype.kind == "f" else 2**31 + 1
    if array.size and not -limit < array.min().item() <= array.max().item() < limit:
        raise Unknown("a value is too large, or not a number")
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)


@_moves(RESHAPES)
def _reshape(facts: OpFacts, shapes: list[Shape]) -> Array:
    return facts.value().reshape(shapes[0])


@_moves("TRANSPOSE")
def _transpose(facts: OpFacts, shapes: list[Shape]) -> Array:
    return facts.value().transpose(facts.ints(1))


@_moves(SLICES)
def _slice(facts: OpFacts, shapes: list[Shape]) -> Array:
    return facts.value()[(*facts.index(), ...)]


@_moves("CONCATENATION")
def _concatenation(facts: OpFacts, shapes: list[Shape]) -> Array:
    return np.concatenate(facts.all_values(), facts.option("axis"))


@_moves("PACK")
def _pack(facts: OpFacts, shapes: list[Shape]) -> Array:
    return np.stack(facts.all_values(), facts.option("axis"))


@_moves("UNPACK")
def _unpack(facts: OpFacts, shapes: list[Shape]) -> list[Array]:
    parts = np.split(facts.value(), len(shapes), facts.option("axis"))
    return [part.reshape(shapes[0]) for part in parts]


@_moves("SPLIT SPLIT_V")
def _split(facts: OpFacts, shapes: list[Shape]) -> list[Array]:
    source_at, axis_at = (1, 0) if facts.op.type == "SPLIT" else (0, 2)
    (axis,) = facts.ints(axis_at)
    ends = list(accumulate(shape[axis] for shape in shapes))
    return list(np.split(facts.value(source_at), ends[:-1], axis))


@_moves("GATHER GATHER_ND")
def _gather(facts: OpFacts, shapes: list[Shape]) -> Array:
    table, indices = facts.all_values()
    if facts.option("batch_dims") or (indices < 0).any():
        raise Unknown("it has batch axes or a negative index")
    if facts.op.type == "GATHER_ND":
        return table[(*np.moveaxis(indices, -1, 0), ...)]
    return np.take(table, indices.ravel(), facts.option("axis")).reshape(shapes[0])


@_computes("EMBEDDING_LOOKUP")
def _lookup(facts: OpFacts, shapes: list[Shape]) -> Array:
    (indices, values), (_, table, output) = facts.all_values(), facts.op.tensors
    if (indices < 0).any():
        raise Unknown("it has a negative index")
    if table.dtype == output.dtype:
        return np.asarray(values[indices])
    found = _plain_quantization(table)
    if table.dtype != "INT8" or any(found.zero_point) or (found.per_channel and found.axis):
        raise Unknown("its table is not INT8 with a scale for each row")
    scales = np.broadcast_to(np.array(found.scale, "f4"), len(values))[indices]
    return np.asarray((values[indices].T * scales).T)


@_computes("FULLY_CONNECTED")
def _fully_connected(facts: OpFacts, shapes: list[Shape]) -> Array:
    weights = _wide(facts, 1)
    sums = _wide(facts).reshape(-1, weights.shape[1]) @ weights.T
    return np.reshape(sums + (_wide(facts, 2) if facts.op.input(2) else 0), shapes[0])


@_moves("TILE")
def _tile(facts: OpFacts, shapes: list[Shape]) -> Array:
    return np.tile(facts.value(), facts.ints(1))


@_moves("BROADCAST_TO FILL")
def _broadcast(facts: OpFacts, shapes: list[Shape]) -> Array:
    return np.broadcast_to(facts.value(int(facts.op.type == "FILL")), shapes[0])


@_moves("REVERSE_V2")
def _reverse(facts: OpFacts, shapes: list[Shape]) -> Array:
    return np.flip(facts.value(), facts.ints(1))


@_computes("PAD PADV2")
def _pad(facts: OpFacts, shapes: list[Shape]) -> Array:
    filler = _wide(facts, 2).item() if facts.op.input(2) else 0
    return np.pad(_wide(facts), facts.pairs(1), constant_values=filler)


@_computes("SHAPE")
def _shape(facts: OpFacts, shapes: list[Shape]) -> Array:
    return np.array(facts.shape(), np.int64)


@_computes("RANK")
def _rank(facts: OpFacts, shapes: list[Shape]) -> Array:
    return np.array(facts.op.present_inputs[0].rank)


@_computes("ZEROS_LIKE")
def _zeros(facts: OpFacts, shapes: list[Shape]) -> Array:
    return np.broadcast_to(np.int8(0), shapes[0])


@_computes("BROADCAST_ARGS")
def _broadcast_args(facts: OpFacts, shapes: list[Shape]) -> Array:
    return np.array(np.broadcast_shapes(facts.ints(0), facts.ints(1)), np.int64)


@_computes("RANGE")
def _range(facts: OpFacts, shapes: list[Shape]) -> Array:
    # The kernel adds the step again and again, and so rounds again and again.
    start, _, delta = facts.all_values()
    steps = np.full(shapes[0], delta.item(), start.dtype)
    steps[:1] = start.item()
    return np.cumsum(steps, dtype=start.dtype)


@_computes("CAST")
def _cast(facts: OpFacts, shapes: list[Shape]) -> Array:
    if not all(tensor.dtype in _CAST_TYPES for tensor in facts.op.tensors):
        raise Unknown("it casts from or to an unusual type")
    return facts.value()


@_computes("SELECT SELECT_V2")
def _select(facts: OpFacts, shapes: list[Shape]) -> Array:
    condition, chosen, other = facts.all_values()
    if facts.op.type == "SELECT":
        condition = condition.reshape(condition.shape + (1,) * (len(shapes[0]) - condition.ndim))
    return np.where(condition, chosen, other)


@_computes("CUMSUM")
def _cumsum(facts: OpFacts, shapes: list[Shape]) -> Array:
    if facts.option("exclusive") or facts.option("reverse"):
        raise Unknown("it is exclusive or reversed")
    (axis,) = facts.ints(1)
    return np.cumsum(_wide(facts), axis)


def _divide(left: Array, right: Array) -> Array:
    """Integer division rounds towards zero."""
    found: Array = (
        left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right
    )
    return found


def _floor_divide(left: Array, right: Array) -> Array:
    found: Array = np.floor(left / right) if left.dtype.kind == "f" else left // right
    return found


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind != "f" and np.abs(np.float_power(base, exponent)).max(initial=0) >= 2**31:
        raise Unknown("a power is too large")
    found: Array = base**exponent
    return found


ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": _divide,
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": np.mod,
    "POW": _power,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "ADD_N": lambda *terms: reduce(np.add, terms),
    "EQUAL": np.equal,
    "NOT_EQUAL": np.not_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
    "LOGICAL_NOT": np.logical_not,
    "ABS": np.abs,
    "NEG": np.negative,
    "SIGN": np.sign,
    "SQUARE": np.square,
    "FLOOR": np.floor,
    "CEIL": np.ceil,
    "ROUND": np.rint,
    "SQRT": np.sqrt,
    "RSQRT": lambda values: 1 / np.sqrt(values),
    "EXP": np.exp,
    "LOG": np.log,
    "SIN": np.sin,
    "COS": np.cos,
    "TANH": np.tanh,
    "LOGISTIC": logistic,
    **{Activation(code).name: methodcaller("clip", *bounds) for code, bounds in CLAMPS.items()},
}


@_computes(ELEMENTWISE)
def _elementwise(facts: OpFacts, shapes: list[Shape]) -> Array:
    count = 1 if facts.op.type in UNARY else len(facts.values) if facts.op.type == "ADD_N" else 2
    return ELEMENTWISE[facts.op.type](*(_wide(facts, at) for at in range(count)))


_REDUCERS: dict[str, Callable[..., Array]] = {
    "SUM": np.sum,
    "MEAN": np.mean,
    "REDUCE_MAX": np.max,
    "REDUCE_MIN": np.min,
    "REDUCE_PROD": np.prod,
    "REDUCE_ALL": np.all,
    "REDUCE_ANY": np.any,
}


@_computes(_REDUCERS)
def _reduction(facts: OpFacts, shapes: list[Shape]) -> Array:
    values = _wide(facts)
    if not values.size and facts.op.type != "REDUCE_PROD":
        raise Unknown("it reduces nothing")
    axes = tuple(set(facts.axes(1, values.ndim))) if values.ndim else ()
    # As floats, integers can't overflow unseen, and those that fit the output are exact.
    is_arithmetic = facts.op.type in ("SUM", "MEAN", "REDUCE_PROD")
    found = _REDUCERS[facts.op.type](values.astype(np.float64) if is_arithmetic else values, axes)
    if values.dtype.kind == "i" and np.abs(found).max(initial=0) >= 2**53:
        raise Unknown("the result is too large")
    return np.reshape(found, shapes[0])


FOLDABLE = frozenset({*COPIERS, *_COMPUTERS, *QUANTIZED_KERNELS})


def scale_and_zero(tensor: Tensor) -> tuple[float, int]:
    found = _plain_quantization(tensor)
    if found.per_channel:
        raise Unknown(f"{tensor.name!r} is not quantized per tensor")
    return found.scale[0], found.zero_point[0]


def dequantized(tensor: Tensor) -> NDArray[Any]:
    """A constant's values as floats."""
    found = _plain_quantization(tensor)
    along = [-1 if found.per_channel and axis == found.axis else 1 for axis in range(tensor.rank)]
    if found.per_channel and tensor.rank == 1:
        # Old converters give a depthwise bias the axis of its weights.
        along = [-1]
    scale, zero = (np.reshape(np.array(x, "f4"), along) for x in (found.scale, found.zero_point))
    with np.errstate(all="ignore"):
        return np.asarray((stored_values(tensor).astype("f4") - zero) * scale)


def stored_values(tensor: Tensor) -> NDArray[Any]:
    """A constant's values as they are stored, with INT4 unpacked. Raises Unknown if it can't."""
    if tensor.dtype != "INT4" or tensor.data is None or tensor.sparsity:
        if (values := tensor.values()) is None:
            raise Unknown(f"{tensor.name!r} is not a plain constant")
        return values
    # Two to a byte, the first in the low half.
    packed = np.frombuffer(tensor.data, np.int8, tensor.nbytes)
    halves = np.stack([packed << 4 >> 4, packed >> 4], axis=1)
    return halves.ravel()[: tensor.elements].reshape(tensor.shape)


def _plain_quantization(tensor: Tensor) -> Quantization:
    found = tensor.quantization
    if found is None or found.details or not found.scale or not found.zero_point:
        raise Unknown(f"{tensor.name!r} has no plain scale and zero point")
    if not all(0 <= scale < 1e30 for scale in found.scale):
        raise Unknown(f"{tensor.name!r} has a scale that is negative or not finite")
    return found
