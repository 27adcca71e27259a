"""What a rule is, and the list of all of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder

Propose = Callable[[Op, Builder], Tensor | Sequence[Tensor]]
"""Returns a tensor for each output of the op: new, constant, or one that is computed already."""


@dataclass(frozen=True)
class Rule:
    name: str
    op_types: frozenset[str]
    """Empty for a rule that looks at every op."""
    propose: Propose
    lossy: bool
    """Always changes results. A rule that does so only for some types calls `Builder.lossy`."""
    tidy: bool
    """Only ever simplifies, so it is tried on every op and for every device."""
    mends: frozenset[str] = frozenset()
    """Hazards among neighbours, which no one op shows. Only it is tried there, and only there."""


RULES: dict[str, Rule] = {}
"""In the order in which they are tried. Importing `rewrites.rules` fills it."""


def rule(
    name: str,
    op_types: str | Iterable[str] = (),
    *,
    lossy: bool = False,
    tidy: bool = False,
    mends: str = "",
) -> Callable[[Propose], Propose]:
    """Declare a rule. The first line of its docstring goes into the manual.

    A rule sees one op, whose producers have had their turn. It never edits or removes anything:
    the driver rewires the readers and drops what is dead.
    """

    def declare(propose: Propose) -> Propose:
        assert name not in RULES, f"two rules are called {name}"
        types = op_types.split() if isinstance(op_types, str) else op_types
        RULES[name] = Rule(name, frozenset(types), propose, lossy, tidy, frozenset(mends.split()))
        return propose

    return declare
