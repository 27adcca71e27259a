"""Take the user's own inputs, from a .npz file or from arrays, and check them against a model."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tflite_tac.errors import UsageError, suggestion
from tflite_tac.graph import Tensor
from tflite_tac.graph.tensor import NUMPY_TYPES
from tflite_tac.verification.sample_inputs import Arrays

Inputs = str | os.PathLike[str] | Mapping[str, ArrayLike]
Ends = Mapping[str, Mapping[str, Tensor]]
"""The inputs of each signature, by name."""


def given_steps(inputs: Inputs, ends: Ends) -> dict[str, list[Arrays]]:
    """For each signature that has arrays, those of each step.

    An array is called NAME, or SIGNATURE/NAME. One with an extra first axis holds a step a row.
    """
    arrays = dict(inputs) if isinstance(inputs, Mapping) else _read_npz(inputs)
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


def _read_npz(path: str | os.PathLike[str]) -> dict[str, ArrayLike]:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"inputs are a .npz file or a dict of arrays, not {type(path).__name__}")
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise UsageError(f"{path}: cannot read it: {(error.strerror or '').lower()}") from error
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
