"""The report for a terminal."""

from tflite_tac.report.model import Report


def render_text(report: Report, *, ops: bool) -> str:
    lines = [
        f"CPU alone {report.cpu_only.cost:,.0f}, forecast {report.forecast.cost:,.0f}, "
        f"plan {report.plan.cost:,.0f} {report.cost_unit}"
    ]
    for name, share in report.plan.by_device.items():
        lines.append(f"{name}: {share.ops} ops, {share.cost:,.0f}, {share.partitions} partitions")
    for subgraph in report.subgraphs if ops else ():
        lines += [f"{op.index} {op.label!a} {op.device} {op.refusals!a}" for op in subgraph.ops]
    return "\n".join(lines)
