"""Operands that the GPU can't take as they come: too many, repeated, constant, or half-size."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, check_size, operands, present, values_of
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims
from tflite_tac.rewrites.idioms.basics import again, copied, filled
from tflite_tac.rewrites.idioms.cuts import sliced_along
from tflite_tac.rewrites.idioms.weights import quantized_at_rank_4, reshaped, stored
from tflite_tac.rewrites.op_families import BINARY, family
from tflite_tac.rewrites.rule import rule

_IDEMPOTENT = ("MAXIMUM", "MINIMUM", "LOGICAL_AND", "LOGICAL_OR")
_SELECTS = "SELECT SELECT_V2"


@rule("add-n-to-adds", "ADD_N")
def add_n_to_adds(op: Op, build: Builder) -> Tensor:
    """ADD_N becomes a chain of ADD."""
    total, *others = map(present, op.inputs)
    for other in others:
        total = build.op("ADD", [total, other], dims(op.outputs[0]))
    return total


@rule(
    "separate-operands",
    BINARY | family(f"{_SELECTS} PACK BATCH_MATMUL FULLY_CONNECTED CONV_2D DYNAMIC_UPDATE_SLICE"),
)
def separate_operands(op: Op, build: Builder) -> Tensor:
    """An op that reads one tensor twice reads a copy, or is removed if it changes nothing."""
    seen: set[Tensor] = set()
    inputs = list(op.inputs)
    for position, tensor in enumerate(op.inputs):
        if tensor is None or tensor.is_constant:
            continue
        if tensor in seen:
            if op.type in _IDEMPOTENT:
                return tensor
            inputs[position] = copied(build, tensor)
        seen.add(tensor)
    if tuple(inputs) == op.inputs:
        raise Declined("it reads no tensor twice")
    return again(op, build, inputs)


@rule(
    "compute-left-constant",
    "SUB DIV FLOOR_DIV FLOOR_MOD RIGHT_SHIFT LESS LESS_EQUAL GREATER GREATER_EQUAL",
)
def compute_left_constant(op: Op, build: Builder) -> Tensor:
    """An INT32 constant on the left of an ordered op is computed, as 0 * right + constant."""
    left, right = operands(op, 2)
    if left.dtype != "INT32" or not left.is_constant or right.is_constant:
        raise Declined("the left operand is not the only constant, or not INT32")
    zeros = build.op("MUL", [right, build.ints(0)], dims(right))
    return again(op, build, [build.op("ADD", [zeros, left], dims(op.outputs[0])), right])


@rule("compute-update-constants", "DYNAMIC_UPDATE_SLICE")
def compute_update_constants(op: Op, build: Builder) -> Tensor:
    """The constant data of DYNAMIC_UPDATE_SLICE is looked up at run time, by GATHER."""
    *data, start = operands(op, 3)
    constants = [tensor for tensor in data if stored(build, tensor).is_constant]
    if start.is_constant or not constants:
        raise Declined("its data is not constant, or its start is")
    first = sliced_along(build, start, 0, 0, 1)
    zero = build.op("MUL", [first, filled(build, 0, first)], [1])
    for tensor in constants:
        shape = (1, *tensor.shape) if tensor.rank < 4 else (1, tensor.elements)
        found = build.op("GATHER", [reshaped(build, tensor, shape), zero], shape)
        data[data.index(tensor)] = build.reshape(found, tensor.shape)
    return again(op, build, [*data, start])


@rule("widen-float16-constants", f"{_SELECTS} PACK GATHER")
def widen_float16_constants(op: Op, build: Builder) -> Tensor:
    """A FLOAT16 constant that a select, PACK or GATHER reads is stored as FLOAT32."""
    inputs = list(map(present, op.inputs))
    halves = {tensor: half for tensor in inputs if (half := stored(build, tensor)) is not tensor}
    if not halves:
        raise Declined("no input is dequantized from FLOAT16")
    check_size(sum(tensor.nbytes for tensor in halves))
    wide = {tensor: build.constant(values_of(half), "FLOAT32") for tensor, half in halves.items()}
    return again(op, build, [wide.get(tensor, tensor) for tensor in inputs])


@rule("dequantize-to-cast", "DEQUANTIZE")
def dequantize_to_cast(op: Op, build: Builder) -> Tensor:
    """DEQUANTIZE of FLOAT16 values that are computed at run time becomes CAST."""
    (source,) = operands(op, 1)
    if source.dtype != "FLOAT16" or source.is_constant:
        raise Declined("its input is constant, or not FLOAT16")
    return build.op("CAST", [source], dims(source), dtype="FLOAT32")


@rule("dequantize-at-rank-4", "DEQUANTIZE")
def dequantize_at_rank_4(op: Op, build: Builder) -> Tensor:
    """A quantized constant of rank 0 to 3 is dequantized at rank 4."""
    (source,) = operands(op, 1)
    scales = source.quantization
    if source.rank > 3 or source.data is None or source.sparsity or not scales or scales.details:
        raise Declined("its input is no plain quantized constant below rank 4")
    lifted = quantized_at_rank_4(source)
    return build.reshape(again(op, build, [lifted], lifted.shape), source.shape)
