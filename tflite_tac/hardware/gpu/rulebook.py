"""Declare rules and hazards once, for verdicts and for the supported-ops page.

A check's docstring states the requirement or the hazard, and the check returns what it found,
or None. Arguments of the declaration go to both.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from tflite_tac.hardware.device import Effect, Hazard
from tflite_tac.hardware.gpu.forms import FORMS, Delegate

Check = TypeVar("Check", bound=Callable[..., str | None])

EVERY_OP = "*"
BOTH: tuple[Delegate, ...] = ("litert", "classic")
LITERT: tuple[Delegate, ...] = ("litert",)
CLASSIC: tuple[Delegate, ...] = ("classic",)

SEEN = "reproduced with LiteRT 2.4.1's WebGPU accelerator on a software driver"
READ = "read in the delegate's source, not run"


@dataclass(frozen=True, eq=False)
class Rule:
    text: str
    check: Callable[..., str | None]
    for_every_op: bool


@dataclass(frozen=True, eq=False)
class HazardRule(Rule):
    kind: str
    effect: Effect
    way_out: str
    evidence: str

    def hazard(self, found: str) -> Hazard:
        return Hazard(self.kind, self.effect, found, self.way_out, self.evidence)


RULES: dict[tuple[Delegate, str], list[Rule]] = defaultdict(list)
HAZARDS: dict[tuple[Delegate, str], list[HazardRule]] = defaultdict(list)
NEIGHBOUR_HAZARDS: dict[str, list[HazardRule]] = {}
"""ML Drift's, by op. These checks also take the partition that the op is in."""


def requires(on: tuple[Delegate, ...], ops: str, **arguments: object) -> Callable[[Check], Check]:
    """Declare a condition without which the delegates `on` refuse these ops."""

    def declare(check: Check) -> Check:
        bound = partial(check, **arguments) if arguments else check
        rule = Rule(_text(check, arguments), bound, ops == EVERY_OP)
        for entry in _entries(on, ops):
            RULES[entry].append(rule)
        return check

    return declare


def hazard(
    on: tuple[Delegate, ...],
    ops: str,
    kind: str,
    effect: Effect,
    *,
    way_out: str,
    evidence: str = SEEN,
) -> Callable[[Check], Check]:
    """Declare what goes wrong with an accepted op. The classic delegate was never run."""

    def declare(check: Check) -> Check:
        for delegate in on:
            known_by = READ if delegate == "classic" else evidence
            rule = HazardRule(
                _text(check, {}), check, ops == EVERY_OP, kind, effect, way_out, known_by
            )
            for entry in _entries((delegate,), ops):
                HAZARDS[entry].append(rule)
        return check

    return declare


def wrong_output(ops: str, kind: str, way_out: str) -> Callable[[Check], Check]:
    """Declare a case that ML Drift was seen to compute wrongly."""
    return hazard(LITERT, ops, kind, "wrong-output", way_out=way_out)


def fails_to_load(ops: str, kind: str, way_out: str) -> Callable[[Check], Check]:
    """Declare a case that ML Drift was seen to accept, and then fail or crash on."""
    return hazard(LITERT, ops, kind, "load-failure", way_out=way_out)


def among_neighbours(ops: str, kind: str, effect: Effect, way_out: str) -> Callable[[Check], Check]:
    """Declare a hazard of ML Drift that depends on which other ops the GPU has."""

    def declare(check: Check) -> Check:
        rule = HazardRule(_text(check, {}), check, False, kind, effect, way_out, SEEN)
        for _, key in _entries(LITERT, ops):
            NEIGHBOUR_HAZARDS.setdefault(key, []).append(rule)
        return check

    return declare


def either(choices: tuple[object, ...]) -> str:
    *first, last = map(str, choices)
    return f"{', '.join(first)} or {last}" if first else last


def _text(check: Callable[..., object], arguments: dict[str, object]) -> str:
    shown = {k: either(v) if isinstance(v, tuple) else v for k, v in arguments.items()}
    summary = inspect.cleandoc(check.__doc__ or "").split("\n\n")[0]
    return " ".join(summary.split()).format(**shown)


def _entries(on: tuple[Delegate, ...], ops: str) -> Iterator[tuple[Delegate, str]]:
    for key in () if ops == EVERY_OP else ops.split():
        if not any(key in forms for forms in FORMS.values()):
            raise KeyError(key)
    for delegate in on:
        for key in FORMS[delegate] if ops == EVERY_OP else ops.split():
            if key in FORMS[delegate]:
                yield delegate, key
