"""The rule book of Qualcomm's NPU.

It is written from the source of LiteRT's plugin, which is under the Apache licence, and from what
Qualcomm's compiler says of the project's own graphs. Nothing here needs Qualcomm's libraries.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Self

from tflite_tac.graph import Model, Op, Subgraph
from tflite_tac.hardware.device import FLOAT16, QUALCOMM_NPU, GraphHazard, Verdict
from tflite_tac.hardware.float16 import book as float16
from tflite_tac.hardware.litert.qualcomm import graphs, hazards, requirements, windows
from tflite_tac.hardware.litert.qualcomm.kernels import KERNELS, MAX_RANK
from tflite_tac.hardware.rulebook import RuleBook, Rules

# With no infinity, a huge constant makes no NaN, and only a run shows whether it does harm.
_ONLY_RISKS = ("float16-constant", "float16-mask")


class _Book(RuleBook):
    """A compiled model can't be resized, so it is judged at its stored sizes alone."""

    def verdict(self, op: Op, subgraph: Subgraph) -> Verdict:
        return self._as_stored(op, subgraph)

    def graph_hazards(self, model: Model, taken: Sequence[Collection[int]]) -> list[GraphHazard]:
        return self._in_graphs(model, taken)

    def configured(self, **settings: Any) -> Self:
        """It computes in 16 bits, whatever the app asks of the GPU."""
        return super().configured(**settings | {"precision": FLOAT16})


def _float16_rules() -> Rules:
    """Those of the GPUs, except that its layers add up in more than 16 bits."""
    found = Rules()
    found.declared += (
        replace(
            rule,
            way_out=rule.way_out.partition(", or ")[0],
            evidence="known from GPUs; the NPU's simulator rounds much as they do",
        )
        for rule in RuleBook().extended(float16.rules).hazards
        if rule.name != "float16-accumulation" and (rule.is_risk or rule.name not in _ONLY_RISKS)
    )
    return found


QUALCOMM = _Book(
    name=QUALCOMM_NPU,
    evidence="reproduced with QNN 2.51's compiler and simulator, through LiteRT 2.2.0",
    kernels=KERNELS,
    precision=FLOAT16,
    max_rank=MAX_RANK,
    runs_composites=True,
    inlines_composites=True,
).extended(requirements.rules, graphs.rules, hazards.rules, windows.rules, _float16_rules())
