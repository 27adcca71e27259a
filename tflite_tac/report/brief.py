"""The short report of `optimize`: whether the result is right, what has changed, and for what."""

from collections.abc import Iterator

from tflite_tac.hardware.device import FLOAT32, LOAD_FAILURE
from tflite_tac.report import evidence
from tflite_tac.report.model import ReportData
from tflite_tac.report.next_command import command
from tflite_tac.report.summary import accelerator_names
from tflite_tac.report.wording import (
    GUESSED_COSTS,
    NEEDS_OWN_BUFFERS,
    NO_FLEX_LEFT,
    cost,
    counted,
    located,
    number,
    short,
    size,
    some,
)

_MAX_ITEMS = 3
# The costs are estimates, so a smaller difference names no winner.
_EVEN = 1.1
_NOTABLE_GROWTH = 1.05


def fault(report: ReportData) -> str:
    """Why the model must not be shipped, as the end of a sentence. Empty if it may be."""
    if report.emulated and report.emulated.right is False:
        return short(report.emulated.fault, 300)
    if hazard := next((each for each in report.hazards if each.strikes), None):
        effect = "does not load" if hazard.effect == LOAD_FAILURE else "is wrong"
        where = f" at {located(report, [(hazard.subgraph, hazard.ops)])}" if hazard.ops else ""
        return f"it {effect} on the {hazard.device}{where}: {short(hazard.message, 300)}"
    return ""


def brief(report: ReportData, name: str) -> str:
    """`name` is what the result is called."""
    paragraphs = [[_headline(report, name)], list(_table(report)), list(_remarks(report))]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _headline(report: ReportData, name: str) -> str:
    names, count = accelerator_names(report) or "CPU", report.forecast.cpu_ops
    if why := fault(report):
        return f"{name} can't be made right on the {names}: {why}."
    if count == report.op_count:
        return f"{name} runs wholly on the CPU."
    left = f"{counted(count, 'op')} {'is' if count == 1 else 'are'}" if count else "no op is"
    if report.emulated and report.emulated.right and not evidence.unemulated(report):
        return f"{name} is right on the {names}, and {left} left on the CPU."
    if evidence.unemulated(report) or (report.emulated is None and report.precision == FLOAT32):
        return f"{name} has no known fault on the {names}, and {left} left on the CPU."
    return f"{name} was judged from the file alone, and {left} left on the CPU."


def _table(report: ReportData) -> Iterator[str]:
    if not (effect := report.rewrite_effect):
        return
    sides, unit = (effect.before, effect.after), report.cost_unit
    rows = [("", "before", "after", "")]

    def add(label: str, cells: Iterator[str], remark: str = "") -> None:
        rows.append((label, next(cells), next(cells), remark))

    if evidence.has_error(report):
        remark = f"emulated, on {evidence.inputs_words(report)}"
        add(f"Error in {report.precision}", map(evidence.error_words, sides), remark)
    if any(side.loads is False for side in sides):
        add("Loads", ({True: "yes", False: "no", None: "maybe"}[side.loads] for side in sides))
    if any(side.hazards for side in sides):
        is_avoided = report.hazards and not any(each.strikes for each in report.hazards)
        remark = "only where those ops do not run" if is_avoided else ""
        add("Hazards", (f"{side.hazards:,}" for side in sides), remark)
    add("Ops on the CPU", (f"{side.cpu_ops:,}" for side in sides))
    if any(side.npu_partitions for side in sides):
        add("NPU partitions", (f"{side.npu_partitions:,}" for side in sides))
    if any(side.kernels for side in sides):
        add("GPU kernels", (f"{side.kernels or 0:,}" for side in sides))
    phone = short(report.reference.partition(" (")[0].partition(",")[0], 32) or "Cost"
    add(phone, (cost(side.forecast_cost, unit) for side in sides), "estimated")
    old, new = (side.file_bytes or 0 for side in sides)
    if max(old, new) > _NOTABLE_GROWTH * min(old, new) + 4096:
        add("File", map(size, (old, new)))
    widths = [max(len(row[at]) for row in rows) for at in range(3)]
    for label, before, after, remark in rows:
        cells = label.ljust(widths[0]), before.rjust(widths[1]), after.rjust(widths[2]), remark
        yield f"  {'   '.join(cells)}".rstrip()


def _remarks(report: ReportData) -> Iterator[str]:
    emulated, forecast = report.emulated, report.forecast
    if fault(report):
        yield from evidence.culprit_lines(report)
        yield from {
            f"Way out: {short(h.way_out, 200)}." for h in report.hazards if h.strikes and h.way_out
        }
    elif emulated and emulated.right:
        yield from evidence.coverage(report)
    else:
        yield from evidence.sentences(report)
    yield from report.given_up
    if report.risks and not fault(report):
        first = report.risks[0]
        yield f"{counted(len(report.risks), 'risk')} left: {short(first.message, 200)}."
    changes = [each.message for each in report.interface_changes]
    yield from changes[:_MAX_ITEMS]
    if left := changes[_MAX_ITEMS:]:
        yield f"The interface has {counted(len(left), 'more change')}; `inspect` lists them."
    if NO_FLEX_LEFT in report.notes:
        yield NO_FLEX_LEFT
    yield from (f"Note: {each}." for each in report.warnings if each.endswith(NEEDS_OWN_BUFFERS))
    if lossy := [each.rule for each in report.rewrites if each.lossy]:
        yield f"Results change beyond rounding, by {some(lossy, _MAX_ITEMS)}."
    if forecast.loads is None:
        yield "Whether it loads depends on the app; `inspect` says why."
    elif forecast.loads and forecast.loads_gpu_only is False and forecast.cpu_ops < report.op_count:
        yield "It loads only if the app also allows the CPU."
    # What one accelerator refuses may run on the next.
    causes = [
        each.cause
        for each in report.blockers
        if any(report.subgraphs[each.subgraph].ops[op].forecast == "CPU" for op in each.ops)
    ]
    if causes and not report.given_up and not report.advised_flags:
        yield f"On the CPU: {short(causes[0], 200)}."
    if GUESSED_COSTS in report.notes and not fault(report):
        yield GUESSED_COSTS
    if forecast.cost > _EVEN * report.cpu_only.cost > 0 and not fault(report):
        times = number(forecast.cost / report.cpu_only.cost)
        yield f"By the estimate, the CPU alone is {times} times as fast on this model."
    if flags := [each for each in report.advised_flags or () if each != "--rewrite"]:
        given = report.invocation
        yield f"For more: {command('optimize', *given, *flags)}"
