"""What running a model on its trials showed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tflite_tac.report.model import InputRange
from tflite_tac.verification.inputs import End
from tflite_tac.verification.trials import Role, Trial


class OutputError(NamedTuple):
    signature: str
    name: str
    error: float
    """A share of the range of its worst part. Infinite for NaN, or if the run failed."""
    tolerance: float
    detail: str = ""

    @property
    def is_right(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Outcome:
    """One model on one trial."""

    trial: Trial
    behaves: bool
    """Whether the original, in float32, gives results there that float16 can be held to."""
    errors: tuple[OutputError, ...] = ()
    """Of the emulation against float32. Empty where nothing was emulated."""
    change: str = ""
    """How a rewrite's result in float32 differs from the original's, or why it does not run."""
    is_lost: bool = False
    """Whether the original is right there, and this rewrite of it is not."""

    @property
    def error(self) -> float:
        return max((each.error for each in self.errors), default=0.0)

    @property
    def is_right(self) -> bool:
        """True too where nothing can be said, because the original does not behave."""
        return not self.change and all(each.is_right for each in self.errors)

    @property
    def fault(self) -> str:
        """What is wrong, in words. Empty if nothing is."""
        if self.change or (self.is_right and not self.is_lost):
            return self.change
        worst = max(self.errors, key=lambda each: each.error / each.tolerance)
        size = f"has an error of {worst.error:.2g}" if worst.error < math.inf else "is wrong"
        return f"output {worst.name!r} {size} in float16: {worst.detail}"


class WorkingRange(NamedTuple):
    """For one input. All trials between `low` and `high` that behave are right, if any is."""

    source: str
    """A `Kind`."""
    low: float | None
    high: float | None
    """None for strings."""
    fails_above: float | None = None
    """The greatest magnitude in the first larger trial that is wrong."""
    fails_below: float | None = None
    """The same in the first smaller one."""


@dataclass(frozen=True)
class Assessment:
    outcomes: tuple[Outcome, ...] = ()
    failure: str = ""
    """Why running shows nothing. The verdict is then from the file alone."""
    rounds: bool = False
    """Whether any op computes in float16. If none does, nothing was emulated."""
    inputs: Mapping[End, WorkingRange] = field(default_factory=dict)
    """What the trials that fit held."""
    notes: tuple[str, ...] = ()
    """On samples that show nothing."""

    @property
    def fitting(self) -> list[Outcome]:
        return [each for each in self.outcomes if each.trial.fits]

    @property
    def wrong(self) -> list[Outcome]:
        """On the inputs that fit the model, the worst first."""
        return sorted((e for e in self.fitting if not e.is_right), key=lambda each: -each.error)

    @property
    def is_right(self) -> bool:
        """On the inputs that fit the model. False if it could not be run."""
        return not self.failure and not self.wrong

    @property
    def error(self) -> float:
        """The largest on the inputs that fit the model."""
        return max((each.error for each in self.fitting), default=0.0)

    @property
    def errors(self) -> list[OutputError]:
        """The worst of each output, on the inputs that fit the model."""
        worst: dict[End, OutputError] = {}
        for each in (error for outcome in self.fitting for error in outcome.errors):
            end = each.signature, each.name
            worst[end] = max(worst.get(end, each), each, key=lambda error: error.error)
        return list(worst.values())

    @property
    def lost(self) -> list[Outcome]:
        """Where a rewrite does harm: the original is right there, and it is not.

        The trials that fit come first, and then the rungs from the most ordinary scale outwards.
        """
        return sorted((each for each in self.outcomes if each.is_lost), key=_remoteness)

    @property
    def changed(self) -> list[Outcome]:
        """The part of `lost` that is wrong even in float32, or no longer runs."""
        return [each for each in self.outcomes if each.change]

    @property
    def working_range(self) -> dict[End, WorkingRange]:
        return {end: self._widened(end, checked) for end, checked in self.inputs.items()}

    @property
    def input_ranges(self) -> list[InputRange]:
        """The working range as reports have it."""
        return [InputRange(*end, **each._asdict()) for end, each in self.working_range.items()]

    def _widened(self, end: End, checked: WorkingRange) -> WorkingRange:
        if checked.low is None or checked.high is None or self.wrong:
            return checked
        rungs = [
            each
            for each in self.outcomes
            if each.trial.role == Role.RUNG and each.behaves and end in each.trial.spans
        ]
        # Where several inputs climb together, any may be at fault, but for one that is left behind.
        usual = _peak((checked.low, checked.high))
        moved = [r for r in rungs if not _peak(r.trial.spans[end]) == usual < r.trial.peak]
        rungs = [each for each in rungs if len(each.trial.spans) == 1] or moved
        wrong = [_peak(each.trial.spans[end]) for each in rungs if not each.is_right]
        above = min((peak for peak in wrong if peak >= usual), default=None)
        below = max((peak for peak in wrong if peak < usual), default=None)
        spans = (each.trial.spans[end] for each in rungs if each.is_right)
        ends = [value for span in spans if above is None or _peak(span) < above for value in span]
        low, high = min([checked.low, *ends]), max([checked.high, *ends])
        return WorkingRange(checked.source, low, high, above, below)


def _remoteness(outcome: Outcome) -> float:
    trial = outcome.trial
    return -1 if trial.fits else abs(math.log2(trial.peak / 16)) if trial.peak else math.inf


def _peak(span: tuple[float, float]) -> float:
    return max(map(abs, span))
