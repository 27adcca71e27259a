"""The planning options that several commands share. Their names are the flags' names."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from tflite_tac.errors import UsageError, suggestion
from tflite_tac.hardware.registry import DEFAULT_PROFILE
from tflite_tac.hardware.target import DEFAULT_DEVICES, Devices, Target, resolve_target
from tflite_tac.placement.pins import Filters
from tflite_tac.placement.plan import STRATEGIES
from tflite_tac.rewrites.options import RewriteOptions

Texts = str | Sequence[str]
PinList = str | Sequence[str] | Mapping[str, str]
"""Each "SUBJECT=DEVICE", or a mapping from subject to device."""


class PlanningOptions(TypedDict, total=False):
    """An option that is None counts as not given."""

    devices: Devices | None
    profile: str | os.PathLike[str] | None
    strategy: str | None
    rewrite: bool | None
    allow_lossy: bool | None
    rule: Texts | None
    skip_rule: Texts | None
    static_shapes: bool | None
    pin: PinList | None
    pin_except: PinList | None
    pin_type: PinList | None
    skip_subgraph: Texts | None
    include_subgraph: Texts | None


@dataclass(frozen=True)
class Planning:
    """The options, checked and with defaults filled in."""

    target: Target
    strategy: str = STRATEGIES[0]
    filters: Filters = field(default_factory=Filters)
    rewriting: RewriteOptions = field(default_factory=RewriteOptions)
    warnings: tuple[str, ...] = ()

    @property
    def changes_graph(self) -> bool:
        return self.rewriting.rewrite or bool(self.rewriting.rule)


def given(options: PlanningOptions) -> dict[str, Any]:
    """Those that were really given. An unknown name is an error, as for any function."""
    known = PlanningOptions.__annotations__
    for name in options:
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}{suggestion(name, known)}")
    return {
        name: value for name, value in options.items() if value is not None and value is not False
    }


def planning_from(options: PlanningOptions) -> Planning:
    values = given(options)
    strategy = str(values.get("strategy", STRATEGIES[0])).strip().lower()
    if strategy not in STRATEGIES:
        raise UsageError(f"unknown strategy {strategy!r}; choose from {', '.join(STRATEGIES)}")
    target = resolve_target(
        values.get("profile", DEFAULT_PROFILE), values.get("devices", DEFAULT_DEVICES)
    )
    return Planning(
        target,
        strategy,
        Filters(*(_texts(values, name) for name in Filters.__annotations__)),
        RewriteOptions(
            bool(values.get("rewrite")),
            bool(values.get("allow_lossy")),
            _texts(values, "rule"),
            _texts(values, "skip_rule"),
            bool(values.get("static_shapes")),
        ),
        tuple(_warnings(values, target)),
    )


def _texts(values: dict[str, Any], name: str) -> tuple[str, ...]:
    value = values.get(name, ())
    if isinstance(value, Mapping):
        return tuple(f"{subject}={device}" for subject, device in value.items())
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"{name} takes a string or a list of strings, not {value!r}")
    return items


def _warnings(values: dict[str, Any], target: Target) -> Iterable[str]:
    if not values.get("rewrite") and not values.get("rule"):
        for name in ("allow_lossy", "skip_rule", "static_shapes"):
            if values.get(name):
                yield f"--{name.replace('_', '-')} does nothing without --rewrite or --rule"
    if "devices" not in values:
        for name in sorted(target.profile.devices.keys() - {*target.names, "NNAPI"}):
            yield f"the profile's {name} is not used; list it, as in --devices {name},GPU,CPU"
