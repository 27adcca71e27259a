"""Which ops are to blame for a failure, in words."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tflite_tac.gate.result import Ops
from tflite_tac.report.findings import blocker_finding
from tflite_tac.report.model import OpReport
from tflite_tac.report.reasons import held_weights, held_words
from tflite_tac.report.report import Report
from tflite_tac.report.wording import cost, counted, located, short, some

_MAX_BLOCKERS = 3
_COSTLIEST = 3


def ops_where(report: Report, wanted: Callable[[OpReport], bool]) -> list[Ops]:
    found = (Ops(s.index, [op.index for op in s.ops if wanted(op)]) for s in report.subgraphs)
    return [each for each in found if each.ops]


def on_cpu(report: Report) -> list[Ops]:
    return ops_where(report, lambda op: op.forecast == "CPU")


def described(report: Report, ops: list[Ops]) -> str:
    types = (report.subgraphs[e.subgraph].ops[op].label for e in ops for op in e.ops)
    places = located(report, [(each.subgraph, each.ops) for each in ops])
    return f"{places} ({some(map(short, types), 3)})"


def causes(report: Report, ops: list[Ops], label: str = "on the CPU") -> list[str]:
    """The blockers behind these ops, then the ops."""
    concerned = {(each.subgraph, op) for each in ops for op in each.ops}
    blockers = [
        blocker
        for blocker in report.blockers
        if any((blocker.subgraph, op) in concerned for op in blocker.ops + blocker.stranded_ops)
    ]
    # The flags that remove a blocker are not those of `check`.
    findings = [
        blocker_finding(report, replace(b, fixed_by=b.fixed_by and f"annotate {b.fixed_by}"))
        for b in blockers[:_MAX_BLOCKERS]
    ]
    lines = []
    for found in findings:
        *reasons, outlook = found.details
        lines += [f"{found.headline}: {'; '.join(reasons)}", outlook]
    if len(blockers) > len(findings):
        lines.append(f"and {counted(len(blockers) - len(findings), 'more blocker')}")
    if held := concerned.intersection(held_weights(report)):
        lines.append(held_words(len(held)))
    return [*lines, f"{label}: {described(report, ops)}"] if ops else []


def costly(report: Report, subgraphs: Sequence[int]) -> tuple[list[str], list[Ops]]:
    """Why these subgraphs cost what they do: ops that fall back, and the costliest ops."""
    chosen = set(subgraphs)
    fallen = [e for e in on_cpu(report) if e.subgraph in chosen]
    priced = [
        (op.costs[op.forecast] or 0.0, Ops(index, [op.index]))
        for index in subgraphs
        for op in report.subgraphs[index].ops
    ]
    top = sorted(priced, key=lambda each: -each[0])[:_COSTLIEST]
    words = [f"{described(report, [op])} {cost(value, report.cost_unit)}" for value, op in top]
    dearest = [
        op for _, op in top if report.subgraphs[op.subgraph].ops[op.ops[0]].forecast != "CPU"
    ]
    return [*causes(report, fallen), f"costliest: {', '.join(words)}"], fallen + dearest
