"""Read what the GPU accelerator prints: it has no API that tells what it took."""

import re
from dataclasses import dataclass

_PARTIAL = re.compile(
    r"not supported by GPU delegate:\n(?P<reasons>.*?)\n?"
    r"\w+ operations will run on the GPU, and (?:the remaining|all) (?P<cpu_ops>\d+)",
    re.DOTALL,
)
_ADAPTER = re.compile(r"Selected adapter: (?P<name>.*?), arch=(?P<details>.*)")


@dataclass(frozen=True)
class Adapter:
    name: str
    is_software: bool
    """A driver that runs on the CPU gives real verdicts and results, but meaningless timings."""


@dataclass(frozen=True)
class AcceleratorLog:
    cpu_ops: int = 0
    """Ops left on the CPU, over all subgraphs."""
    reasons: tuple[str, ...] = ()
    """Why ops were refused, in the accelerator's words, each reason once."""


def read_accelerator_log(text: str) -> AcceleratorLog:
    entries = list(_PARTIAL.finditer(text))
    reasons = {line for entry in entries for line in entry["reasons"].splitlines() if line}
    return AcceleratorLog(sum(int(entry["cpu_ops"]) for entry in entries), tuple(sorted(reasons)))


def repeats_itself(text: str) -> bool:
    """Whether a subgraph may have been reported twice, as a loop's are when it is prepared."""
    entries = [entry[0] for entry in _PARTIAL.finditer(text)]
    return len(set(entries)) < len(entries)


def read_adapter(text: str) -> Adapter | None:
    found = _ADAPTER.search(text)
    return Adapter(found["name"], "software" in found["details"].lower()) if found else None
