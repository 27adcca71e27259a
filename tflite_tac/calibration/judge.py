"""Fit one device, see how the fit does on timings that it was not shown, and refuse a bad one."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tflite_tac.calibration.fit import Sample, fit, held_out_estimates
from tflite_tac.errors import UsageError
from tflite_tac.hardware.latency import Rate

_MIN_MODELS = 5
CONTRADICTION = 2.0
"""Timings that are out by this factor are not just noisy."""

# One odd model among many is outvoted. This share of them is not.
_MAX_CONTRADICTING = 0.2
# Fewer models may each lean on rates that no other one shows.
_PLENTY = 20


class UnfitTimings(UsageError):
    """The timings are too few, or no rates can explain them."""


@dataclass(frozen=True)
class HeldOut:
    """A model's time, and its estimate by a fit that did not use it."""

    model: str
    measured_us: float
    estimated_us: float

    @property
    def error(self) -> float:
        """Relative to the measured time; below 0 if the estimate is too low."""
        return self.estimated_us / self.measured_us - 1

    @property
    def factor(self) -> float:
        """How many times too high or too low the estimate is."""
        return math.exp(abs(math.log(self.estimated_us / self.measured_us)))


@dataclass(frozen=True)
class DeviceFit:
    device: str
    hardware: str
    constants: Mapping[Rate, float]
    held_out: tuple[HeldOut, ...]

    @property
    def median_error(self) -> float:
        return statistics.median(abs(case.error) for case in self.held_out)

    @property
    def worst(self) -> HeldOut:
        return max(self.held_out, key=lambda case: case.factor)


def fit_device(
    device: str, hardware: str, samples: Sequence[Sample], prior: Mapping[Rate, float]
) -> DeviceFit:
    """Raises UnfitTimings rather than return constants that mean nothing."""
    if len(samples) < _MIN_MODELS:
        raise UnfitTimings(
            f"the {device} timings are too few: a fit needs {_MIN_MODELS} different models, "
            f"and has {len(samples)}"
        )
    _refuse_inversions(device, samples, list(prior))
    estimates = held_out_estimates(samples, prior)
    held_out = [HeldOut(s.name, s.measured_us, e) for s, e in zip(samples, estimates, strict=True)]
    found = DeviceFit(device, hardware, fit(samples, prior), tuple(held_out))
    # With few models, a miss mostly shows how little the others say about the one left out.
    limit = CONTRADICTION * math.sqrt(max(1, _PLENTY / len(samples)))
    if (typical := statistics.median(case.factor for case in held_out)) > limit:
        worst = found.worst
        doubt = ", or are too few for such different models" if len(samples) < _PLENTY else ""
        raise UnfitTimings(
            f"the {device} timings contradict each other{doubt}: fitted to the rest, a typical "
            f"one is missed {typical:.1f}-fold. {worst.model} took "
            f"{milliseconds(worst.measured_us)}, where the rest imply "
            f"{milliseconds(worst.estimated_us)}"
        )
    return found


def milliseconds(microseconds: float) -> str:
    return f"{float(f'{microseconds / 1000:.3g}'):g} ms"


def _refuse_inversions(device: str, samples: Sequence[Sample], keys: Sequence[Rate]) -> None:
    """A model that does at least as much of everything as another can't be much quicker."""
    amounts = np.array([[s.known_us, *(s.amounts.get(key, 0.0) for key in keys)] for s in samples])
    times = np.array([sample.measured_us for sample in samples])
    pairs = [
        (times[small] / times[large], large, int(small))
        for large in range(len(samples))
        for small in np.flatnonzero(
            (amounts <= amounts[large]).all(1) & (times > CONTRADICTION * times[large])
        )
    ]
    # One wrong timing can contradict many right ones, so count the side that has fewer.
    odd = min(len({pair[side] for pair in pairs}) for side in (1, 2))
    if odd >= _MAX_CONTRADICTING * len(samples):
        large, small = (samples[index] for index in max(pairs)[1:])
        raise UnfitTimings(
            f"the {device} timings contradict each other: {large.name} does at least as much "
            f"work of every kind as {small.name}, yet took {milliseconds(large.measured_us)} "
            f"against {milliseconds(small.measured_us)}"
        )
