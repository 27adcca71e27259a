"""What an enforced plan has added to a model, in figures and in words."""

from collections.abc import Iterator, Sequence

from tflite_tac.graph import Op, Subgraph
from tflite_tac.graph.facts import shielded_subgraphs
from tflite_tac.hardware.device import Device
from tflite_tac.hardware.refusals import (
    Refusal,
)
from tflite_tac.placement.calls import is_cpu_only, partition_calls
from tflite_tac.placement.forecast import Forecast
from tflite_tac.report.model import Enforcement, ReportData
from tflite_tac.report.wording import counted

# Each time that LiteRT prepares a caller anew, it throws the callee's GPU partition away: twice
# while it loads, and once in the first call. A CPU-only caller is first prepared after all that.
_BUILDS_OF_A_CALLEE = 4


def enforcement_of(forecast: Forecast) -> Enforcement | None:
    subgraphs, calls = forecast.model.subgraphs, partition_calls(forecast.model)
    cpu_only = {index for index, subgraph in enumerate(subgraphs) if is_cpu_only(subgraph)}
    if not calls and not cpu_only:
        return None
    callers = {callee: caller for caller, found in calls.items() for callee in found.values()}
    on_gpu = [len(each) - each.count(forecast.target.cpu) for each in forecast.assignments]
    kept_off = cpu_only | shielded_subgraphs(forecast.model)
    called = callers.keys() - kept_off
    rebuilt = sum(on_gpu[callee] for callee in called if callers[callee] not in cpu_only)
    return Enforcement(
        gpu_calls=len(called),
        cpu_calls=len(callers.keys() & kept_off),
        ops_without_xnnpack=sum(len(subgraphs[i].ops) - len(calls.get(i, ())) for i in cpu_only),
        load_factor=1 + (_BUILDS_OF_A_CALLEE - 1) * rebuilt / (sum(on_gpu) or 1),
    )


def own_refusals(op: Op, opened: Subgraph, device: Device) -> Sequence[Refusal]:
    """For an op of a CPU-only subgraph, given that subgraph under another name."""
    return device.verdict(op, opened).refusals or [Refusal("the enforced plan keeps it on the CPU")]


def enforcement_lines(report: ReportData) -> Iterator[str]:
    if (found := report.enforcement) is None:
        return
    calls = found.gpu_calls + found.cpu_calls
    means = f" through {counted(calls, 'added call')}" if calls else ""
    if all(op.device == op.forecast for each in report.subgraphs for op in each.ops):
        yield f"A stock runtime follows the plan{means}, if the app also allows the CPU."
    else:
        yield (
            f"A stock runtime follows an earlier plan{means}, not this one. "
            "To replace it, annotate with --enforce-plan."
        )
    if count := found.ops_without_xnnpack:
        yield f"CPU-only subgraphs hold {counted(count, 'op')}, which XNNPACK can't speed up."
    if found.load_factor > 1:
        yield (
            f"Load time: setting the GPU up takes up to {found.load_factor:.1f} times as long, "
            f"since each called partition is built {_BUILDS_OF_A_CALLEE} times."
        )
    elif found.gpu_calls:
        yield "Load time: no GPU partition is built more than once."
