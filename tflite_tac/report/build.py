"""Make a Report from a forecast and a plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count

from tflite_tac.analysis.decoder import decoder_of
from tflite_tac.graph import Subgraph, Tensor
from tflite_tac.graph.facts import dequantizes_constant, inference_type, unknown_parts
from tflite_tac.graph.ops import LOOPS
from tflite_tac.placement.blockers import Blocker
from tflite_tac.placement.calls import is_cpu_only
from tflite_tac.placement.forecast import Forecast, PlacedHazard
from tflite_tac.placement.plan import Plan
from tflite_tac.placement.problem import Assignment, Price, price
from tflite_tac.placement.stored_plan import StoredPlan
from tflite_tac.placement.table import CostTable
from tflite_tac.report import model as r
from tflite_tac.report.enforcement import enforcement_of, own_refusals
from tflite_tac.report.report import Report
from tflite_tac.report.wording import GUESSED_COSTS
from tflite_tac.serde.provenance import history


@dataclass(frozen=True)
class _Priced:
    """One assignment of the whole model; each list goes by subgraph."""

    assignments: Sequence[Assignment]
    prices: list[Price]
    partitions: list[list[r.PartitionReport]]

    @property
    def cost(self) -> float:
        return sum(each.total for each in self.prices)


def build_report(
    forecast: Forecast,
    plan: Plan,
    blockers: Sequence[Blocker],
    *,
    name: str,
    stored_plan: StoredPlan,
    stored: bool = False,
    warnings: Sequence[str] = (),
) -> Report:
    """The parts about rewrites are left empty."""
    target, model = forecast.target, forecast.model
    planned, predicted = (
        _priced(forecast, plan.assignments),
        _priced(forecast, forecast.assignments),
    )
    costs = [
        r.Costs(
            ours.total, theirs.total, price(t.problem, [target.cpu] * len(t.subgraph.ops)).total
        )
        for t, ours, theirs in zip(forecast.tables, planned.prices, predicted.prices, strict=True)
    ]
    entry = cache(lambda subgraph: _signature(forecast, model.reachable([subgraph]), costs))
    decoder = decoder_of(model)
    tokens = {each.entry.key: each.length for each in decoder.phases} if decoder else {}
    gap = plan.slack and plan.slack / (planned.cost or 1.0)
    return Report(
        format=r.FORMAT,
        model=as_text(name),
        profile=as_text(target.profile.name),
        cost_unit=target.profile.cost_unit,
        reference=target.reference,
        io_on_cpu=target.profile.io_on_cpu,
        devices=target.names,
        stored_plan=stored_plan,
        plan=r.PlanSummary(
            planned.cost, gap == 0, gap, plan.strategy, stored, *_breakdown(forecast, planned)
        ),
        forecast=r.ForecastSummary(
            predicted.cost,
            forecast.loads,
            _load_reasons(forecast),
            forecast.cpu_ops,
            *_breakdown(forecast, predicted),
            forecast.loads_gpu_only,
            forecast.kernels if forecast.launches else None,
            forecast.shaders if forecast.launches else None,
            forecast.load_cost,
        ),
        cpu_only=r.CpuOnlySummary(sum(each.cpu_only for each in costs)),
        signatures=[
            replace(
                entry(signature.subgraph),
                key=as_text(signature.key),
                tokens=tokens.get(signature.key),
            )
            for signature in model.signatures
        ],
        blockers=[_blocker(each, target.names) for each in blockers],
        hazards=[_hazard(placed, target.names) for placed in forecast.hazards],
        precision=target.precision,
        risks=[_hazard(placed, target.names) for placed in forecast.risks],
        rewrites=[],
        rewrite_effect=None,
        interface_changes=history(forecast.model).interface_changes,
        notes=_notes(forecast),
        warnings=list(map(as_text, warnings)),
        subgraphs=[
            r.SubgraphReport(
                index,
                as_text(model.subgraph_names[index]),
                costs[index],
                planned.partitions[index],
                predicted.partitions[index],
                *_ends(model.subgraphs[index]),
                _ops(forecast, index, plan.assignments[index]),
            )
            for index in range(len(costs))
        ],
        enforcement=enforcement_of(forecast),
    )


def as_text(name: str) -> str:
    r"""Bytes of a name that are no UTF-8 show as \xff, so that every format can hold the name."""
    if name.isascii():
        return name
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def _priced(forecast: Forecast, assignments: Sequence[Assignment]) -> _Priced:
    names, numbers = forecast.target.names, count()

    def partition(table: CostTable, assignment: Assignment, ops: list[int]) -> r.PartitionReport:
        """They are numbered through the whole model, as TensorFlow's tool does."""
        device, kind = names[assignment[ops[0]]], inference_type(table.subgraph.ops[ops[0]])
        return r.PartitionReport(f"func_{next(numbers)}_{device}_{kind}", device, ops)

    pairs = list(zip(forecast.tables, assignments, strict=True))
    return _Priced(
        assignments,
        [price(table.problem, each) for table, each in pairs],
        [[partition(t, each, ops) for ops in t.problem.partitions(each)] for t, each in pairs],
    )


def _blocker(blocker: Blocker, names: list[str]) -> r.BlockerReport:
    return r.BlockerReport(
        blocker.subgraph,
        blocker.ops,
        len(blocker.stranded),
        blocker.stranded,
        blocker.gain,
        fixed_by=None,
        cause=as_text(blocker.cause),
        device=names[blocker.device],
        cause_op=blocker.cause_op,
    )


def _breakdown(
    forecast: Forecast, priced: _Priced
) -> tuple[dict[str, r.DeviceShare], float, float]:
    """Each device's share, then the cost of transfers and of start-up."""
    shares = {}
    for index, name in enumerate(forecast.target.names):
        costs = [
            row[index]
            for table, assignment in zip(forecast.tables, priced.assignments, strict=True)
            for row, device in zip(table.problem.costs, assignment, strict=True)
            if device == index
        ]
        parts = sum(
            p.device == name and not all(op in table.calls for op in p.ops)
            for table, found in zip(forecast.tables, priced.partitions, strict=True)
            for p in found
        )
        is_cpu = index == forecast.target.cpu
        calls = sum(len(table.calls) for table in forecast.tables) if is_cpu else 0
        shares[name] = r.DeviceShare(len(costs) - calls, sum(costs, 0.0), parts)
    prices = priced.prices
    return (
        shares,
        sum(each.transfers for each in prices),
        sum((each.startup for each in prices), 0.0),
    )


def _ops(forecast: Forecast, subgraph: int, planned: Assignment) -> list[r.OpReport]:
    table, names = forecast.tables[subgraph], forecast.target.names
    producers, predicted = table.subgraph.producers, forecast.assignments[subgraph]

    @cache
    def facts(first: int) -> tuple[str, str, bool, bool, list[str]]:
        op = table.subgraph.ops[first]
        unknown = bool(unknown_parts(op))
        output = _describe(op.outputs[0]) if op.outputs else ""
        operands = [_describe(each) if each else "" for each in op.inputs]
        return inference_type(op), output, unknown, dequantizes_constant(op), operands

    by_name = cache(lambda row: dict(zip(names, row, strict=True)))
    opened = replace(table.subgraph, name="") if is_cpu_only(table.subgraph) else None
    reports, columns = [], list(zip(names, table.verdicts, strict=True))
    for index, op in enumerate(table.subgraph.ops):
        costs: dict[str, float | None] = dict(by_name(tuple(table.problem.costs[index])))
        kind, output, unknown, constant, operands = facts(table.alike[index])
        refusals = {}
        for name, verdicts in columns:
            if verdicts[index].refusals:
                costs[name] = None
                device = forecast.target.devices[names.index(name)]
                found = own_refusals(op, opened, device) if opened else verdicts[index].refusals
                refusals[name] = [as_text(each.by(name)) for each in found]
        reports.append(
            r.OpReport(
                index,
                op.type,
                as_text(op.custom_code),
                as_text(op.name),
                names[planned[index]],
                names[predicted[index]],
                kind,
                costs,
                refusals,
                sorted({producers[t] for t in op.inputs if t in producers}),
                output,
                unknown,
                constant,
                index in table.calls,
                operands,
            )
        )
    return reports


def _ends(subgraph: Subgraph) -> tuple[list[int], list[int]]:
    readers, producers = subgraph.readers, subgraph.producers
    return (
        sorted({op for tensor in subgraph.inputs for op in readers.get(tensor, ())}),
        sorted({producers[tensor] for tensor in subgraph.outputs if tensor in producers}),
    )


def _describe(tensor: Tensor) -> str:
    text = f"{tensor.dtype}{list(tensor.shape_signature or tensor.shape)}".replace(" ", "")
    return f"constant {text}" if tensor.is_constant else text


def _signature(forecast: Forecast, subgraphs: list[int], costs: list[r.Costs]) -> r.SignatureReport:
    parts = [costs[index] for index in subgraphs]
    total = r.Costs(
        sum(part.plan for part in parts),
        sum(part.forecast for part in parts),
        sum(part.cpu_only for part in parts),
    )
    kernels = forecast.kernels_of(subgraphs) if forecast.launches else None
    return r.SignatureReport("", subgraphs, total, kernels)


def _hazard(placed: PlacedHazard, names: list[str]) -> r.HazardReport:
    hazard = placed.hazard
    return r.HazardReport(
        placed.subgraph,
        list(placed.ops),
        names[placed.device],
        hazard.kind,
        hazard.effect,
        as_text(hazard.message),
        hazard.way_out,
        hazard.evidence,
        placed.strikes,
    )


def _load_reasons(forecast: Forecast) -> list[str]:
    certain = [
        h.hazard for h in forecast.hazards if h.strikes and h.hazard.effect == "load-failure"
    ]
    return list(dict.fromkeys(as_text(hazard.message) for hazard in certain + forecast.doubts))


def _notes(forecast: Forecast) -> list[str]:
    notes = []
    subgraphs = forecast.model.subgraphs
    if forecast.target.profile.prices_stored_shapes and any(
        tensor.is_resizable for subgraph in subgraphs for tensor in subgraph.tensors
    ):
        notes.append("Resizable dimensions are priced at their stored size.")
    has_npu = forecast.target.npu is not None
    if has_npu and forecast.compiled_partitions and forecast.target.profile.is_built_in:
        notes.append(GUESSED_COSTS)
    tables = forecast.tables
    # Where the trips are known, the condition runs more often than the loop starts.
    if any(
        tables[condition].runs <= table.runs
        for table in tables
        for loop in table.subgraph.ops_of(LOOPS)
        for condition in loop.called_subgraphs[:1]
    ):
        notes.append(
            "A loop is counted as one trip where the file does not tell how many it makes."
        )
    return notes
