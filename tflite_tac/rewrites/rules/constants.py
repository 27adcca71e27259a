"""Ops whose result is known before the model runs."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, check_size, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.idioms.basics import MAX_MADE_UP_BYTES
from tflite_tac.rewrites.idioms.weights import stored
from tflite_tac.rewrites.inference.call import Call
from tflite_tac.rewrites.inference.propagation import stored_shape, stored_values
from tflite_tac.rewrites.inference.shapes import output_shapes
from tflite_tac.rewrites.inference.values import COPIERS, FOLDABLE, output_values
from tflite_tac.rewrites.op_families import moved
from tflite_tac.rewrites.rule import rule

_SHAPE_READERS = {"SHAPE", "RANK", "ZEROS_LIKE"}

# How much larger than its inputs a folded constant may be where no device needs it folded.
_FREE_GROWTH_BYTES = 2**16


@rule("fold-constants", FOLDABLE, tidy=True)
def fold_constants(op: Op, build: Builder) -> list[Tensor]:
    """An op on constants or on a fixed shape becomes a constant, unless the file would grow."""
    return _folded(op, build, _FREE_GROWTH_BYTES)


@rule("fold-large-constants", FOLDABLE - {"CAST"})
def fold_large_constants(op: Op, build: Builder) -> list[Tensor]:
    """An op that makes up to 16 MiB from small constants, such as a mask, becomes a constant."""
    return _folded(op, build, MAX_MADE_UP_BYTES)


def _folded(op: Op, build: Builder, growth_bytes: int) -> list[Tensor]:
    inputs = _known_inputs(op, build)
    call = Call(op, [stored_shape(t) for t in inputs], [stored_values(t) for t in inputs])
    shapes = output_shapes(call)
    # FLOAT16 weights are rearranged as they are stored, and dequantized afterwards.
    is_halved = inputs != list(op.inputs)
    dtype = "FLOAT16" if is_halved else None
    results = [
        build.tensor(shape, old, dtype) for shape, old in zip(shapes, op.outputs, strict=True)
    ]
    size = sum(result.nbytes for result in results)
    check_size(size)
    growth = size - sum(tensor.nbytes for tensor in set(inputs) if tensor.is_constant)
    if growth > growth_bytes:
        raise Declined(f"the file would grow by {growth:,} bytes")
    constants = [
        build.constant(values, result.dtype, result.quantization)
        for values, result in zip(output_values(call, shapes), results, strict=True)
    ]
    if is_halved:
        return [build.op("DEQUANTIZE", [each], each.shape, dtype="FLOAT32") for each in constants]
    return constants


def _known_inputs(op: Op, build: Builder) -> list[Tensor]:
    inputs = operands(op, len(op.inputs))
    if op.type in _SHAPE_READERS:
        return inputs
    if op.type in COPIERS:
        halves = {tensor: stored(build, tensor) for tensor in moved(op)}
        if all(half.dtype == "FLOAT16" for half in halves.values()):
            inputs = [halves.get(tensor, tensor) for tensor in inputs]
    if not all(tensor.is_constant or tensor.shape == (0,) for tensor in inputs):
        raise Declined("an input is not constant")
    return inputs
