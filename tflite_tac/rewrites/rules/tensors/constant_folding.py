"""Ops whose result is known before the model runs, and sparse constants, stored dense."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_tac.analysis.constants import COPIERS, FOLDABLE, output_values
from tflite_tac.analysis.op_facts import OpFacts
from tflite_tac.analysis.propagation import stored_shape, stored_values
from tflite_tac.analysis.shapes import output_shapes
from tflite_tac.graph import Op, SparseDimension, Sparsity, Tensor
from tflite_tac.graph.facts import moved
from tflite_tac.graph.tensor import NUMPY_TYPES
from tflite_tac.rewrites.builder import Builder, Declined, check_size, operands
from tflite_tac.rewrites.emit.basics import MAX_MADE_UP_BYTES, clone_op
from tflite_tac.rewrites.emit.weights import fp16_source
from tflite_tac.rewrites.rule import rule

_SHAPE_READERS = {"SHAPE", "RANK", "ZEROS_LIKE"}

# How much larger than its inputs a folded constant may be where no device needs it folded.
_FREE_GROWTH_BYTES = 2**16


@rule("fold-constants", FOLDABLE, canonical=True)
def fold_constants(op: Op, build: Builder) -> list[Tensor]:
    """An op on constants or on a fixed shape becomes a constant, unless the file would grow."""
    return _folded(op, build, _FREE_GROWTH_BYTES)


@rule("fold-large-constants", FOLDABLE - {"CAST"})
def fold_large_constants(op: Op, build: Builder) -> list[Tensor]:
    """An op that makes up to 16 MiB from small constants, such as a mask, becomes a constant."""
    return _folded(op, build, MAX_MADE_UP_BYTES)


def _folded(op: Op, build: Builder, growth_bytes: int) -> list[Tensor]:
    inputs = _known_inputs(op, build)
    facts = OpFacts(op, [stored_shape(t) for t in inputs], [stored_values(t) for t in inputs])
    shapes = output_shapes(facts)
    # FLOAT16 weights are rearranged as they are stored, and dequantized afterwards.
    is_halved = inputs != list(op.inputs)
    dtype = "FLOAT16" if is_halved else None
    results = [
        build.tensor_like(shape, old, dtype) for shape, old in zip(shapes, op.outputs, strict=True)
    ]
    size = sum(result.nbytes for result in results)
    check_size(size)
    growth = size - sum(tensor.nbytes for tensor in set(inputs) if tensor.is_constant)
    if growth > growth_bytes:
        raise Declined(f"the file would grow by {growth:,} bytes")
    constants = [
        build.constant(values, result.dtype, result.quantization)
        for values, result in zip(output_values(facts, shapes), results, strict=True)
    ]
    if is_halved:
        return [build.op("DEQUANTIZE", [each], each.shape, dtype="FLOAT32") for each in constants]
    return constants


def _known_inputs(op: Op, build: Builder) -> list[Tensor]:
    inputs = operands(op, len(op.inputs))
    if op.type in _SHAPE_READERS:
        return inputs
    if op.type in COPIERS:
        halves = {tensor: fp16_source(build, tensor) for tensor in moved(op)}
        if all(half.dtype == "FLOAT16" for half in halves.values()):
            inputs = [halves.get(tensor, tensor) for tensor in inputs]
    if not all(tensor.is_constant or tensor.shape == (0,) for tensor in inputs):
        raise Declined("an input is not constant")
    return inputs


@rule("fold-densify", "DENSIFY")
def fold_densify(op: Op, build: Builder) -> Tensor:
    """DENSIFY becomes a dense constant."""
    (source,) = operands(op, 1)
    return build.constant(_dense_values(source), source.dtype, op.outputs[0].quantization)


@rule("densify-weights", "FULLY_CONNECTED")
def densify_weights(op: Op, build: Builder) -> Tensor:
    """The sparse weights of FULLY_CONNECTED are stored dense."""
    source, weights = operands(op, 2)
    values = _dense_values(weights)
    if weights.is_quantized:
        build.lossy("the sparse and the dense quantized kernels round differently")
    dense = build.constant(values, weights.dtype, weights.quantization)
    return clone_op(op, build, [source, dense, *op.inputs[2:]])


def _dense_values(tensor: Tensor) -> NDArray[Any]:
    """What is not stored is 0, as in the runtime, whatever the zero point."""
    sparsity, dtype = tensor.sparsity, NUMPY_TYPES.get(tensor.dtype)
    if sparsity is None or tensor.data is None or dtype is None:
        raise Declined(f"{tensor.name!r} is not a sparse constant")
    check_size(tensor.nbytes)
    sizes, steps = _levels(tensor.shape, sparsity)
    available = len(tensor.data) // dtype.itemsize
    # Each node of a level needs a stored value or segment, which bounds the work by the file.
    lengths = [len(level.segments) for level in sparsity.dimensions if level.segments is not None]
    offsets: NDArray[Any] = np.zeros(1, np.int64)
    for level, size, step in zip(sparsity.dimensions, sizes, steps, strict=True):
        offsets = _descend(offsets, level, size, step, max([available, *lengths]))
    if len(offsets) > available:
        raise Declined(f"{tensor.name!r} has fewer values than indices")
    dense = np.zeros(tensor.elements, dtype)
    dense[offsets] = np.frombuffer(tensor.data, dtype, len(offsets))
    return dense.reshape(tensor.shape)


def _levels(shape: tuple[int, ...], sparsity: Sparsity) -> tuple[list[int], list[int]]:
    """For each level of the stored tree, its extent, and how far one step moves the dense offset.

    A blocked axis makes two levels: one counts blocks, and one numbered past the rank counts the
    places in a block.
    """
    order, rank = sparsity.traversal_order, len(shape)
    if sorted(order) != list(range(rank + len(sparsity.block_map))) or min(shape, default=0) < 1:
        raise Declined("the traversal order does not fit the shape")
    sizes = list(shape)
    steps = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(sparsity.block_map, rank):
        block = sparsity.dimensions[order.index(inner)].size
        if not 0 <= axis < rank or block < 1 or sizes[axis] % block:
            raise Declined("the blocks do not fit the shape")
        sizes.append(block)
        steps.append(steps[axis])
        sizes[axis] //= block
        steps[axis] *= block
    return [sizes[axis] for axis in order], [steps[axis] for axis in order]


def _descend(
    offsets: NDArray[Any], level: SparseDimension, size: int, step: int, most: int
) -> NDArray[Any]:
    """From the dense offsets of one level's nodes to those of their children."""
    if level.segments is None or level.indices is None:
        if level.size != size or len(offsets) * size > most:
            raise Declined("a dense level does not fit the shape, or the stored values")
        return np.ravel(offsets[:, None] + np.arange(size) * step)
    segments = level.segments[: len(offsets) + 1].astype(np.int64)
    counts = np.diff(segments)
    is_whole = len(counts) == len(offsets) and segments[0] == 0
    if not is_whole or counts.min(initial=0) < 0 or segments[-1] > len(level.indices):
        raise Declined("the segments do not fit the indices")
    indices = level.indices[: segments[-1]].astype(np.int64)
    if indices.min(initial=0) < 0 or indices.max(initial=0) >= size:
        raise Declined("a sparse index is out of range")
    return np.ravel(np.repeat(offsets, counts) + indices * step)
