"""Why the forecast puts each op where it does."""

from typing import Literal, NamedTuple

from tflite_tac.report.model import OpReport, ReportData
from tflite_tac.report.wording import counted, op_numbers


class Reason(NamedTuple):
    kind: Literal["", "refused", "stranded", "hazard"]
    text: str


_HELD_WEIGHTS = "float16 weights stay on the CPU while any other op does"

_NONE = Reason("", "")


def op_reasons(report: ReportData) -> list[list[Reason]]:
    """By subgraph, then op. Empty for an op that gives no trouble."""
    reasons = [[_refusal(op) for op in subgraph.ops] for subgraph in report.subgraphs]
    for subgraph, op in held_weights(report):
        reasons[subgraph][op] = Reason("stranded", _HELD_WEIGHTS)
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


def held_weights(report: ReportData) -> list[tuple[int, int]]:
    """Subgraph and op of each accepted DEQUANTIZE that falls back, though no blocker strands it."""
    blocked = sorted({blocker.subgraph for blocker in report.blockers})
    stranded = {(each.subgraph, op) for each in report.blockers for op in each.stranded_ops}
    return [
        (subgraph, op.index)
        for subgraph in blocked
        for op in report.subgraphs[subgraph].ops
        if op.constant and op.forecast == "CPU" and not op.refusals
        if (subgraph, op.index) not in stranded
    ]


def held_words(count: int) -> str:
    return f"{counted(count, 'DEQUANTIZE op')} besides: {_HELD_WEIGHTS}"


def _refusal(op: OpReport) -> Reason:
    if not op.refusals:
        return _NONE
    texts = (f"{device} refuses: {'; '.join(found)}" for device, found in op.refusals.items())
    return Reason("refused", ". ".join(texts))
