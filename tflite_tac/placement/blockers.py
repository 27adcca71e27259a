"""Which refused ops keep which supported ones off the main accelerator, and at what cost."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tflite_tac.graph.facts import shielded_subgraphs
from tflite_tac.placement.calls import is_cpu_only
from tflite_tac.placement.forecast import Forecast, Offer
from tflite_tac.placement.partitions import connected
from tflite_tac.placement.problem import Ledger
from tflite_tac.placement.table import CostTable


@dataclass
class Blocker:
    subgraph: int
    device: int
    ops: list[int]
    stranded: list[int] = field(default_factory=list)
    gain: float = 0.0
    """What the forecast saves if these ops and the stranded ones join the device's partition.

    It takes for granted the blockers between here and that partition, so the gains add up.
    """
    cause: str = ""
    cause_op: int | None = None


def blockers(forecast: Forecast) -> list[Blocker]:
    """Largest gain first."""
    found: list[Blocker] = []
    if (device := forecast.main_accelerator) is None:
        return found
    hidden = shielded_subgraphs(forecast.model) if device == forecast.target.npu else ()
    for index, table in enumerate(forecast.tables):
        offer, problem = forecast.offers[index][device], table.problem
        if len(offer.kept) == len(offer.groups) or is_cpu_only(table.subgraph) or index in hidden:
            continue
        ledger = Ledger(problem, forecast.assignments[index])
        own = _outwards(index, table, device, offer)
        for blocker in own:
            blocker.gain += ledger.move(blocker.ops + blocker.stranded, device)
            blocker.cause_op = by_gravity(table, device, blocker.ops)[0]
            blocker.cause = cause_of(table, device, blocker.cause_op)
        if own and not offer.kept:
            own[0].gain -= problem.startup[device] + problem.partition_costs.get(device, 0.0)
        elif own and problem.handover and not table.calls:
            # Only with the last of them gone does the CPU run nothing.
            own[-1].gain += problem.handover[device]
        found += own
    return sorted(found, key=lambda blocker: (-blocker.gain, blocker.subgraph, blocker.ops))


def by_gravity(table: CostTable, device: int, refused: Sequence[int]) -> list[int]:
    """Ops that are refused together, the likeliest root cause first.

    That is the costliest op without a kernel. Failing that it is the earliest, since the others
    tend to inherit a type or a rank from it.
    """
    ops, costs = sorted(refused), table.problem.costs
    lacking = {op for op in ops if table.verdicts[device][op].refusals[0].lacks_kernel}
    gravest = sorted(sorted(lacking), key=lambda op: -costs[op][table.problem.cpu])
    return gravest + [op for op in ops if op not in lacking]


def cause_of(table: CostTable, device: int, op: int) -> str:
    first = table.verdicts[device][op].refusals[0]
    return first.message if first.lacks_kernel else f"{table.subgraph.ops[op].label}: {first}"


def _outwards(subgraph: int, table: CostTable, device: int, offer: Offer) -> list[Blocker]:
    """Walk the runtime's subsets both ways from the largest one.

    Accepting a refused subset would merge the supported subsets on either side of it, so it
    strands the one that lies farther out.
    """
    centre = offer.kept[0] if offer.kept else -1
    refused = [not accepted for accepted in table.accepted(device)]
    kept = set(offer.kept)
    losing = set(offer.wanted) - kept
    found: list[Blocker] = []
    # Stranded for want of a connection, or because float16 weights stay on the CPU, which any
    # blocker brings about.
    unclaimed = [*{op for index in kept for op in offer.groups[index]}.difference(offer.taken)]
    for step, stop in ((-1, -1), (1, len(offer.groups))):
        for index in range(centre + step, stop, step):
            ops = [op for op in offer.groups[index] if refused[op] and op not in table.calls]
            beyond = offer.groups[index + step] if index + step in losing else []
            if not ops:
                unclaimed += beyond
                continue
            earlier, later = offer.groups[index - 1 : index], offer.groups[index + 1 : index + 2]
            feeding = {p for group in later for op in group for p in table.predecessors[op]}
            clusters = list(connected(table.predecessors, ops))
            # Side by side between two supported subsets, they only strand anything together.
            joint = [c for c in clusters if beyond and earlier and not feeding.isdisjoint(c)]
            joint = joint or (clusters if beyond else [])
            if joint:
                found.append(
                    Blocker(subgraph, device, sorted(op for c in joint for op in c), [*beyond])
                )
            firsts = {cluster[0] for cluster in joint}
            found += [Blocker(subgraph, device, c) for c in clusters if c[0] not in firsts]
            if {index - 1, index + 1} <= kept:
                found[-1].gain += table.problem.partition_costs.get(device, 0.0)
    if found and unclaimed:
        found[-1].stranded = sorted(found[-1].stranded + unclaimed)
    return found
