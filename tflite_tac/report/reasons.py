"""Why the forecast puts each op where it does."""

from typing import Literal, NamedTuple

from tflite_tac.report.model import OpReport, Report
from tflite_tac.report.wording import op_numbers


class Reason(NamedTuple):
    kind: Literal["", "refused", "stranded", "hazard"]
    text: str


_NONE = Reason("", "")


def op_reasons(report: Report) -> list[list[Reason]]:
    """By subgraph, then op. Empty for an op that gives no trouble."""
    reasons = [[_refusal(op) for op in subgraph.ops] for subgraph in report.subgraphs]
    for blocker in report.blockers:
        stranded = Reason("stranded", f"stranded by {op_numbers(blocker.ops)}")
        for op in blocker.stranded_ops:
            reasons[blocker.subgraph][op] = stranded
    for hazard in report.hazards:
        text = f"hazard on the {hazard.device}: {hazard.message}"
        for op in hazard.ops:
            earlier = reasons[hazard.subgraph][op].text
            reasons[hazard.subgraph][op] = Reason("hazard", f"{earlier and f'{earlier}; '}{text}")
    return reasons


def _refusal(op: OpReport) -> Reason:
    if not op.refusals:
        return _NONE
    texts = (f"{device} refuses: {'; '.join(found)}" for device, found in op.refusals.items())
    return Reason("refused", ". ".join(texts))
