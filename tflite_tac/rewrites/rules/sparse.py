"""Sparse constants, stored dense."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_tac.graph import Op, SparseDimension, Sparsity, Tensor
from tflite_tac.graph.tensor import NUMPY_TYPES
from tflite_tac.rewrites.builder import Builder, check_size, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.idioms.basics import again
from tflite_tac.rewrites.rule import rule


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
    return again(op, build, [source, dense, *op.inputs[2:]])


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
