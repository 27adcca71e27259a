"""What a model is held to. Flags, library arguments and TOML keys are all checked here."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tflite_tac.errors import UsageError

WAIVERS = ("hazard", "load-failure", "unknown-op", "stale-plan")
"""The checks that need no budget. A hazard can also be waived by its kind."""


@dataclass(frozen=True)
class Budgets:
    max_cpu_ops: int | None = None
    min_gpu_share: float | None = None
    max_latency_ms: float | None = None
    allow_fallback: frozenset[str] | None = None
    """Op types and custom codes, in upper case."""
    waive: frozenset[str] = frozenset()
    tolerance: float = 0.02

    @property
    def cpu_op_limit(self) -> int | None:
        """To name the types that may fall back is to say that no others may, even if none is."""
        if self.max_cpu_ops is None and self.allow_fallback is not None:
            return 0
        return self.max_cpu_ops

    def may_fall_back(self, op_type: str, custom_code: str) -> bool:
        return not {op_type, custom_code.upper()}.isdisjoint(self.allow_fallback or ())


def budgets_from(values: Mapping[str, Any], spell: Callable[[str], str]) -> Budgets:
    """`spell` gives the words by which an error calls a key. Other keys are ignored."""
    fields = {}
    for key, (read, wanted) in _READERS.items():
        if values.get(key) is not None:
            try:
                fields[key] = read(values[key])
            except (TypeError, ValueError, OverflowError):
                raise UsageError(f"{spell(key)} must be {wanted}, not {values[key]!r}") from None
    return Budgets(**fields)


def _number(value: Any, most: float = math.inf) -> float:
    if isinstance(value, bool) or not math.isfinite(float(value)) or not 0 <= float(value) <= most:
        raise ValueError(value)
    return float(value)


def _count(value: Any) -> int:
    if not _number(value).is_integer():
        raise ValueError(value)
    return int(_number(value))


def _share(value: Any) -> float:
    """A bare 5 is refused, since it could mean 5% or 500%."""
    if isinstance(value, str) and value.strip().endswith("%"):
        return _number(value.strip()[:-1], 100) / 100
    return _number(value, 1)


def _tolerance(value: Any) -> float:
    """Whoever writes a bare 1 means 1%, and 100% would let the cost double."""
    if "%" not in str(value) and _number(value) >= 1:
        raise ValueError(value)
    return _share(value)


def _words(value: Any) -> list[str]:
    items = [value] if isinstance(value, str) else value
    # It is read again for each model, and an iterator would be empty by the second.
    if isinstance(items, Mapping | Iterator):
        raise TypeError(value)
    return [word for part in ",".join(items).split(",") if (word := part.strip())]


def _op_types(value: Any) -> frozenset[str]:
    return frozenset(word.upper() for word in _words(value))


def _waivers(value: Any) -> frozenset[str]:
    return frozenset(word.lower().replace("_", "-") for word in _words(value))


_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "max_cpu_ops": (_count, "a whole number of 0 or more"),
    "min_gpu_share": (_share, "a share from 0 to 1, or a percentage such as 90%"),
    "max_latency_ms": (_number, "a number of 0 or more"),
    "allow_fallback": (_op_types, "a list of op types"),
    "waive": (_waivers, "a list of names"),
    "tolerance": (_tolerance, "a share below 1, or a percentage such as 5%"),
}
BUDGET_KEYS = tuple(_READERS)
