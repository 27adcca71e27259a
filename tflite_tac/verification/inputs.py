"""The inputs that a model is run on: the user's own, checked against it, or made-up ones."""

import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tflite_tac.analysis.integers import index_limits
from tflite_tac.analysis.masks import mask_inputs
from tflite_tac.errors import UsageError, cannot, suggestion
from tflite_tac.graph import Subgraph, Tensor
from tflite_tac.graph.tensor import NUMPY_TYPES
from tflite_tac.runtime.child import RuntimeFailure

Arrays = dict[str, NDArray[Any]]

STYLES = ("signed", "positive", "counts", "ones", "zeros")
"""From the most telling values to those that the most models take."""

PADDINGS = ((0, 0.6), (0.4, 1), (0, 0), (0, 1))
"""Where the ones of a mask start and stop. Either 0 or 1 may stand for a masked entry."""

_LEAST_MASK = 1000
_MAX_ELEMENTS = 2**30
_WORDS = (b"the", b"quick fox", b"Good", b"bad movie", b"42", "caf\u00e9 au lait".encode())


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


def attention_masks(subgraph: Subgraph, inputs: Mapping[str, Tensor]) -> list[str]:
    """The names of the inputs that mask a softmax, but for token ids that also do so."""
    found = mask_inputs(subgraph, _LEAST_MASK)
    return [
        n
        for n, t in inputs.items()
        if t in found and not any(index_limits(subgraph, t)) and not t.is_quantized
    ]


def padded(mask: NDArray[Any], step: int) -> NDArray[Any]:
    """Ones and zeros like `mask`, with each of PADDINGS in turn along its last axis."""
    length = mask.shape[-1] if mask.ndim else 1
    start, stop = (round(length * share) for share in PADDINGS[step % len(PADDINGS)])
    row = (start <= np.arange(length)) & (np.arange(length) < stop)
    return np.broadcast_to(row if mask.ndim else row[0], mask.shape).astype(mask.dtype)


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
    if limit := min(index_limits(subgraph, tensor), default=0):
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
        if tensor in (op.operand("shape"), op.operand("output_shape")):
            return next((output.shape for output in op.outputs), ())
    return ()


Inputs = str | os.PathLike[str] | Mapping[str, ArrayLike]
Ends = Mapping[str, Mapping[str, Tensor]]
"""The inputs of each signature, by name."""


def given_steps(inputs: Inputs, ends: Ends) -> dict[str, list[Arrays]]:
    """For each signature that has arrays, those of each step.

    An array is called NAME, or SIGNATURE/NAME. One with an extra first axis holds a step a row.
    """
    arrays = read_arrays(inputs)
    names = [name for inputs in ends.values() for name in inputs]
    if list(arrays) == ["arr_0"] and len(set(names)) == 1:
        # What numpy calls an array that was saved without a name.
        arrays = {names[0]: arrays["arr_0"]}
    known = [*names, *(f"{key}/{name}" for key in ends for name in ends[key])]
    for name in arrays:
        if name not in known:
            hint = suggestion(str(name), known) or f"; it has {list(dict.fromkeys(names))}"
            raise UsageError(f"the model has no input {name!r}{hint}")
    if not arrays and names:
        raise UsageError(f"no array is given; the model's inputs are {list(dict.fromkeys(names))}")
    steps = {}
    for key, tensors in ends.items():
        found = {
            name: rows(name, arrays[spelling], tensor)
            for name, tensor in tensors.items()
            for spelling in (name, f"{key}/{name}")
            if spelling in arrays
        }
        if found:
            steps[key] = _steps(found)
    return steps


def read_arrays(path: Inputs, what: str = "inputs") -> dict[str, ArrayLike]:
    if isinstance(path, Mapping):
        return dict(path)
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{what} are a .npz file or a dict of arrays, not {type(path).__name__}")
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise UsageError(cannot("read", path, error)) from error
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        message = "it is no .npz file of plain arrays; write one with numpy.savez"
        raise UsageError(f"{path}: {message}") from error


def rows(name: str, values: ArrayLike, tensor: Tensor) -> list[NDArray[Any]]:
    array = _converted(name, values, tensor.dtype)
    if array.ndim == tensor.rank + 1 and len(array) and fits(array.shape[1:], tensor):
        return [np.asarray(row) for row in array]
    return [checked(name, array, tensor)]


def checked(name: str, values: ArrayLike, tensor: Tensor) -> NDArray[Any]:
    """`values` in the tensor's type. Raises UsageError if its shape or its values don't fit."""
    array = _converted(name, values, tensor.dtype)
    if not fits(array.shape, tensor):
        wanted = list(tensor.shape_signature or tensor.shape)
        raise UsageError(f"input {name!r} must have shape {wanted}, not {list(array.shape)}")
    return array


def fits(shape: tuple[int, ...], tensor: Tensor) -> bool:
    declared = tensor.shape_signature or tensor.shape
    # A file that omits the shape says nothing about it.
    return not declared or (
        len(shape) == len(declared)
        and all(wanted in (size, -1) for size, wanted in zip(shape, declared, strict=True))
    )


def _converted(name: str, values: ArrayLike, dtype: str) -> NDArray[Any]:
    """Floats may be rounded to a narrower float. Nothing else may change a value."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise UsageError(f"input {name!r} is no array: {error}") from error
    if dtype == "STRING" and array.dtype.kind in "SUO":
        return np.char.encode(array, "utf-8") if array.dtype.kind == "U" else array
    wanted = NUMPY_TYPES.get(dtype)
    if wanted is not None and array.dtype.kind in "biuf" + wanted.kind:
        with np.errstate(all="ignore"):
            converted = array.astype(wanted, copy=False)
        if converted is array or np.array_equal(converted, array):
            return converted
        if wanted.kind in "fc" and np.array_equal(np.isinf(converted), np.isinf(array)):
            return converted
    raise UsageError(f"input {name!r} must be {dtype.lower()}; these {array.dtype} values are not")


def _steps(found: Mapping[str, list[NDArray[Any]]]) -> list[Arrays]:
    counts = {name: len(each) for name, each in found.items() if len(each) > 1}
    if len(set(counts.values())) > 1:
        raise UsageError(f"the inputs hold different numbers of steps: {counts}")
    return [
        {name: each[step % len(each)] for name, each in found.items()}
        for step in range(max(counts.values(), default=1))
    ]
