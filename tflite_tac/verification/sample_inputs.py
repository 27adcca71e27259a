"""Make up inputs that a model can run on, and that give each of its ops something to do."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_tac.graph import Op, Subgraph, Tensor
from tflite_tac.graph.tensor import NUMPY_TYPES
from tflite_tac.runtime.child import RuntimeFailure

Arrays = dict[str, NDArray[Any]]

STYLES = ("signed", "positive", "counts", "ones", "zeros")
"""From the most telling values to those that the most models take."""

_MAX_ELEMENTS = 2**30
_WORDS = (b"the", b"quick fox", b"Good", b"bad movie", b"42", "caf\u00e9 au lait".encode())
# Ops whose output holds values of their data input.
_CARRIERS = frozenset(
    """CAST RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE CONCATENATION PACK UNPACK
    SPLIT SPLIT_V TILE BROADCAST_TO PAD SELECT SELECT_V2""".split()  # noqa: SIM905
)
# The operand that gives an op's output its shape.
_SHAPE_OPERANDS = {"RESHAPE": 1, "BROADCAST_TO": 1, "FILL": 0, "TRANSPOSE_CONV": 0}


def sample_inputs(
    subgraph: Subgraph,
    inputs: Mapping[str, Tensor],
    style: str,
    rng: np.random.Generator,
    growth: int = 0,
) -> Arrays:
    """`growth` is added to each resizable dimension."""
    return {
        name: _sample(subgraph, tensor, _shape(name, tensor, growth), style, rng)
        for name, tensor in inputs.items()
    }


def _shape(name: str, tensor: Tensor, growth: int) -> tuple[int, ...]:
    declared = tensor.shape_signature if len(tensor.shape_signature) == tensor.rank else ()
    shape = tuple(
        max(size, 1) + growth if min(size, limit) < 0 else size
        for size, limit in zip(tensor.shape, declared or tensor.shape, strict=True)
    )
    if tensor.dtype not in (*NUMPY_TYPES, "STRING"):
        raise RuntimeFailure(f"input {name!r} is {tensor.dtype}, which Python can't feed")
    if math.prod(size or 1 for size in shape) > _MAX_ELEMENTS or len(shape) > 32:
        raise RuntimeFailure(f"input {name!r} is too large to make up: {list(shape)}")
    return shape


def _sample(
    subgraph: Subgraph, tensor: Tensor, shape: tuple[int, ...], style: str, rng: np.random.Generator
) -> NDArray[Any]:
    if tensor.dtype == "STRING":
        return np.array(np.array(_WORDS)[rng.integers(len(_WORDS), size=shape)])
    dtype = NUMPY_TYPES[tensor.dtype]
    if (target := _target_shape(subgraph, tensor)) and (len(target),) == shape:
        return np.array(target).astype(dtype)
    if style in ("ones", "zeros"):
        return np.full(shape, style == "ones", dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if limit := min(_index_limits(subgraph, tensor), default=0):
        most = np.iinfo(dtype).max + 1 if dtype.kind in "iu" else 2**24
        limit = min(limit, most, 4 if style == "counts" else limit)
        return np.asarray(rng.integers(limit, size=shape)).astype(dtype)
    if dtype.kind in "iu":
        return np.asarray(_integers(tensor, shape, style, rng)).astype(dtype)
    if style == "counts":
        return np.asarray(rng.integers(1, 5, shape)).astype(dtype)
    low = -1.0 if style == "signed" else 0.1
    values = rng.uniform(low, 1.0, shape)
    if dtype.kind == "c":
        return np.asarray(values + 1j * rng.uniform(low, 1.0, shape), dtype)
    return np.asarray(values, dtype)


def _integers(
    tensor: Tensor, shape: tuple[int, ...], style: str, rng: np.random.Generator
) -> NDArray[Any]:
    info = np.iinfo(NUMPY_TYPES[tensor.dtype])
    if info.bits <= 16 and tensor.quantization:
        zero = max(tensor.quantization.zero_point, default=0)
        low = info.min if style == "signed" else min(max(zero + 1, info.min), info.max)
        return rng.integers(low, info.max, shape, endpoint=True)
    if style == "counts":
        return rng.integers(1, 5, shape)
    if style == "positive":
        return rng.integers(1, 21, shape)
    # Eight bits without a scale are pixels. Wider ones stay small, so that products fit.
    low, high = (info.min, info.max) if info.bits == 8 else (max(info.min, -50), 50)
    return rng.integers(low, high, shape, endpoint=True)


def _target_shape(subgraph: Subgraph, tensor: Tensor) -> tuple[int, ...]:
    """For an input that is a shape: the one that the file has for the result."""
    for op in subgraph.consumers(tensor):
        if op.type in _SHAPE_OPERANDS and op.input(_SHAPE_OPERANDS[op.type]) is tensor:
            return next((output.shape for output in op.outputs), ())
    return ()


def _index_limits(subgraph: Subgraph, tensor: Tensor) -> Iterator[int]:
    """The size of each table that this input's values index, wherever they are carried."""
    seen, waiting = {tensor}, [tensor]
    while waiting:
        current = waiting.pop()
        for op in subgraph.consumers(current):
            if (limit := _index_limit(op, current)) is not None:
                yield max(limit, 1)
            elif op.type in _CARRIERS:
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
