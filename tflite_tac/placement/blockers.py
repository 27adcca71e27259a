"""Which refused ops keep which supported ones off the first device, and at what cost."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tflite_tac.placement.calls import is_cpu_only
from tflite_tac.placement.forecast import Forecast, Offer
from tflite_tac.placement.partitions import connected
from tflite_tac.placement.problem import Ledger
from tflite_tac.placement.table import CostTable

_FIRST_DEVICE = 0


@dataclass
class Blocker:
    subgraph: int
    ops: list[int]
    stranded: list[int] = field(default_factory=list)
    gain: float = 0.0
    """What the forecast saves if these ops and the stranded ones join the device's partition.

    It takes for granted the blockers between here and that partition, so the gains add up.
    """
    cause: str = ""


def blockers(forecast: Forecast) -> list[Blocker]:
    """Largest gain first."""
    found = []
    for index, (table, offer) in enumerate(zip(forecast.tables, forecast.offers, strict=True)):
        if offer is None or len(offer.kept) == len(offer.groups) or is_cpu_only(table.subgraph):
            continue
        ledger = Ledger(table.problem, forecast.assignments[index])
        unpaid = 0.0 if offer.kept else table.problem.startup[_FIRST_DEVICE]
        own = _outwards(index, table, offer)
        for blocker in own:
            ops = blocker.ops + blocker.stranded
            blocker.gain = ledger.move(ops, _FIRST_DEVICE) - unpaid
            blocker.cause = cause_of(table, by_gravity(table, blocker.ops)[0])
            unpaid = 0.0
        if own and offer.kept and table.problem.handover and not table.calls:
            # Only with the last of them gone does the CPU run nothing.
            own[-1].gain += table.problem.handover[_FIRST_DEVICE]
        found += own
    return sorted(found, key=lambda blocker: (-blocker.gain, blocker.subgraph, blocker.ops))


def by_gravity(table: CostTable, refused: Sequence[int]) -> list[int]:
    """Ops that are refused together, the likeliest root cause first.

    That is the costliest op without a kernel. Failing that it is the earliest, since the others
    tend to inherit a type or a rank from it.
    """

    def rank(op: int) -> tuple[bool, float, int]:
        has_kernel = "no kernel" not in table.verdicts[_FIRST_DEVICE][op].refusals[0]
        return has_kernel, 0 if has_kernel else -table.problem.costs[op][table.problem.cpu], op

    return sorted(refused, key=rank)


def cause_of(table: CostTable, op: int) -> str:
    reason = table.verdicts[_FIRST_DEVICE][op].refusals[0]
    if "no kernel" in reason:
        return reason[reason.index("no kernel") :]
    return f"{table.subgraph.ops[op].label}: {reason}"


def _outwards(subgraph: int, table: CostTable, offer: Offer) -> list[Blocker]:
    """Walk the runtime's subsets both ways from the largest one.

    Accepting a refused subset would merge the supported subsets on either side of it, so it
    strands the one that lies farther out.
    """
    centre = offer.kept[0] if offer.kept else -1
    refused = [not accepted for accepted in table.accepted(_FIRST_DEVICE)]
    losing = set(offer.wanted) - set(offer.kept)
    found: list[Blocker] = []
    # Stranded only because float16 weights stay on the CPU, which any blocker brings about.
    unclaimed: list[int] = []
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
                found.append(Blocker(subgraph, sorted(op for c in joint for op in c), [*beyond]))
            firsts = {cluster[0] for cluster in joint}
            found += [Blocker(subgraph, c) for c in clusters if c[0] not in firsts]
    if found and unclaimed:
        found[-1].stranded = sorted(found[-1].stranded + unclaimed)
    return found
