"""Find the constants that best explain some timings, staying near a prior where they say little.

A handful of timings can't settle a hundred constants. So each constant is its prior value times
four factors: one for the whole device, one for its row, one for its column and one of its own.
Large factors are penalised, the device's least. A constant that no timing involves thus moves
with its kin, and none turns negative. Errors are relative, and a wild timing loses its weight.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tflite_tac.hardware.latency import Rate

Vector = NDArray[np.float64]

# Standard deviations of the logarithms of the four factors.
_DEVICE_SPREAD, _ROW_SPREAD, _COLUMN_SPREAD, _OWN_SPREAD = 3.0, 0.5, 0.3, 0.4
# Until the timings show otherwise, a model is taken to miss by this much; worth two timings.
_USUAL_MISS, _USUAL_MISS_WEIGHT = 0.1, 2
_WILD_MISSES = 3.0
_STEPS = 60
_FOLDS = 10


@dataclass(frozen=True)
class Sample:
    """One timing, as an equation: known_us + the sum of amounts times constants = measured_us."""

    name: str
    amounts: Mapping[Rate, float]
    measured_us: float
    known_us: float = 0.0

    def estimate_us(self, constants: Mapping[Rate, float]) -> float:
        return self.known_us + sum(constants[key] * amount for key, amount in self.amounts.items())


def fit(samples: Sequence[Sample], prior: Mapping[Rate, float]) -> dict[Rate, float]:
    """Gauss-Newton on the logarithms. Each sample's estimate under the prior must be above 0."""
    keys = list(prior)
    shares = np.array([[s.amounts.get(key, 0.0) * prior[key] for key in keys] for s in samples])
    known = np.array([sample.known_us for sample in samples])
    wanted = np.log([sample.measured_us for sample in samples])
    kinship = _kinship(keys)
    logs = np.full(len(keys), np.median(wanted - np.log(known + shares.sum(1))))
    noise = 1.0
    for _ in range(_STEPS):
        parts = shares * np.exp(logs)
        estimates = known + parts.sum(1)
        misses = wanted - np.log(estimates)
        step, noise = _step(parts / estimates[:, None], misses, logs, kinship, noise)
        largest = np.abs(step).max()
        # Half steps, since the whole one can overshoot and swing for ever.
        logs += step / max(2.0, largest)
        if largest < 1e-5:
            break
    return {key: prior[key] * float(np.exp(log)) for key, log in zip(keys, logs, strict=True)}


def held_out_estimates(samples: Sequence[Sample], prior: Mapping[Rate, float]) -> list[float]:
    """Each sample's estimate by a fit that left it out, along with a tenth of the others."""
    # A fixed stride would leave out all the cases of one precision together.
    folds = np.random.RandomState(0).permutation(len(samples)) % _FOLDS
    fits = {
        fold: fit([s for s, other in zip(samples, folds, strict=True) if other != fold], prior)
        for fold in set(folds)
    }
    return [sample.estimate_us(fits[fold]) for sample, fold in zip(samples, folds, strict=True)]


def _kinship(keys: Sequence[Rate]) -> Vector:
    """The covariance of the constants' logarithms before any timing is seen."""
    rows, columns = (np.array(names) for names in zip(*keys, strict=True))
    kinship: Vector = (
        _DEVICE_SPREAD**2
        + _ROW_SPREAD**2 * (rows[:, None] == rows)
        + _COLUMN_SPREAD**2 * (columns[:, None] == columns)
        + _OWN_SPREAD**2 * np.eye(len(keys))
    )
    return kinship


def _step(
    slopes: Vector, misses: Vector, logs: Vector, kinship: Vector, noise: float
) -> tuple[Vector, float]:
    """The step to the best fit of the linearised problem, and a new estimate of the noise."""
    weights = 1 / (1 + (misses / (_WILD_MISSES * noise)) ** 2)
    pull = kinship @ slopes.T * weights / noise**2
    evidence = pull @ slopes
    inverse = np.linalg.inv(np.eye(len(logs)) + evidence)
    best = inverse @ pull @ (misses + slopes @ logs)
    settled = np.sum(inverse * evidence.T)
    squares = weights @ misses**2 + _USUAL_MISS_WEIGHT * _USUAL_MISS**2
    return best - logs, float(np.sqrt(squares / (len(misses) - settled + _USUAL_MISS_WEIGHT)))
