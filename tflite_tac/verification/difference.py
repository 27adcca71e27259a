"""Measure how far one model's output is from another's."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tflite_tac.graph import Tensor

Runs = Sequence[NDArray[Any]]
"""One output, as each call gave it."""

# A quantized output that hardly moves would make one step of rounding look like a gross error.
MIN_QUANTIZED_RANGE = 40
# Models write such a number for "never this one". In the range, it would hide every error.
_MASK = -1e9


class Difference(NamedTuple):
    error: float
    """A share of the range, or for labels, of the values. Infinite if the two can't compare."""
    detail: str = ""


def difference(expected: Runs, found: Runs, tensor: Tensor, is_narrow: bool = False) -> Difference:
    """`is_narrow` says that `found` was computed in float16, where a mask becomes -inf."""
    for want, got in zip(expected, found, strict=True):
        if want.shape != got.shape:
            return Difference(math.inf, f"its shape is {list(got.shape)}, not {list(want.shape)}")
    want, got = _joined(expected), _joined(found)
    if not want.size:
        return Difference(0.0)
    if is_label(tensor):
        wrong = int(np.count_nonzero(want != got))
        return Difference(wrong / want.size, f"{wrong} of {want.size} values differ" * bool(wrong))
    want, got = _real(want), _real(got)
    if is_narrow:
        got = np.where((want <= _MASK) & np.isneginf(got), want, got)
    finite = np.isfinite(want)
    same = (want == got) | (np.isnan(want) & np.isnan(got))
    if wrong := int(np.count_nonzero(~(same | (finite & np.isfinite(got))))):
        return Difference(math.inf, f"{wrong} of {want.size} values differ in being NaN or inf")
    with np.errstate(over="ignore"):
        largest = float(np.abs(want[finite] - got[finite]).max(initial=0.0))
    if not largest:
        return Difference(0.0)
    unit = "" if tensor.dtype.startswith(("FLOAT", "COMPLEX")) else " steps"
    telling = want[finite & ~(same & (want <= _MASK))]
    return Difference(largest / _range(telling, tensor), f"off by up to {largest:.3g}{unit}")


def is_label(tensor: Tensor) -> bool:
    """Indices, counts, flags and strings are right or wrong, never close."""
    return not tensor.dtype.startswith(("FLOAT", "COMPLEX")) and not tensor.is_quantized


def has_nan(runs: Runs) -> bool:
    return any(run.dtype.kind in "fc" and np.isnan(run).any() for run in runs)


def without_nan(runs: Runs, others: Runs) -> Runs | None:
    """`runs`, with each NaN taken from `others`. None if those have no number to give."""
    pairs = list(zip(runs, others, strict=True))
    if not has_nan(runs) or any(run.shape != other.shape for run, other in pairs):
        return None
    if all(np.isnan(other[np.isnan(run)]).all() for run, other in pairs):
        return None
    return [np.where(np.isnan(run), other, run) for run, other in pairs]


def has_no_numbers(runs: Runs) -> bool:
    values = _joined(runs)
    return values.dtype.kind in "fc" and values.size > 0 and not np.isfinite(values).any()


def hardly_varies(runs: Runs) -> bool:
    """It holds no number or just one, or half of the calls only repeat another's result."""
    values = _joined(runs)
    if has_no_numbers(runs) or (values.size > 1 and (values == values[0]).all()):
        return True
    return 2 * len({run.tobytes() for run in runs}) <= len(runs)


def _joined(runs: Runs) -> NDArray[Any]:
    return np.concatenate([run.reshape(-1) for run in runs])


def _real(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind == "c":
        values = np.concatenate([values.real, values.imag])
    return values.astype(np.float64)


def _range(values: NDArray[Any], tensor: Tensor) -> float:
    """It includes zero, because rounding errors grow with a value's size."""
    if tensor.quantization is None or tensor.dtype.startswith("FLOAT"):
        return float(values.max(initial=0.0) - values.min(initial=0.0)) or 1.0
    zero = min(tensor.quantization.zero_point, default=0)
    return max(float(values.max(initial=zero) - values.min(initial=zero)), MIN_QUANTIZED_RANGE)
