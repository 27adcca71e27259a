"""Shapes in which a resizable dimension is written as minus its stored size.

So (-1, 8) is the usual resizable batch, and merging it with the 8 gives (-8,).
"""

import math
from collections.abc import Iterable

from tflite_tac.analysis.unknown import Unknown
from tflite_tac.graph import Tensor

Dims = tuple[int, ...]


def dims(tensor: Tensor) -> Dims:
    if len(tensor.shape_signature) != tensor.rank:
        return tensor.shape
    return tuple(
        -max(abs(size), 1) if declared == -1 else size
        for size, declared in zip(tensor.shape, tensor.shape_signature, strict=True)
    )


def merged(sizes: Iterable[int]) -> int:
    """The size of these dimensions taken as one, which is resizable if any of them is."""
    sizes = list(sizes)
    product = abs(math.prod(sizes))
    return -product if any(size < 0 for size in sizes) else product


def fixed(*sizes: int) -> Dims:
    """For sizes that a rule is about to write into a constant."""
    if any(size < 0 for size in sizes):
        raise Unknown("a dimension that it needs is resizable")
    return sizes


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unknown(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def with_size(shape: Dims, axis: int, size: int) -> Dims:
    return (*shape[:axis], size, *shape[axis + 1 :])


def grown(shape: Dims, axis: int, amount: int) -> Dims:
    return with_size(shape, axis, shape[axis] + (amount if shape[axis] >= 0 else -amount))
