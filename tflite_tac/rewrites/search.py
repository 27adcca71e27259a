"""Decide which of the possible changes to keep.

Many changes only pay together, as when three blockers stand between two partitions. So make them
all, then take back each that the model is no worse without.
"""

from tflite_tac.placement.partitions import connected
from tflite_tac.rewrites.candidate import Candidate
from tflite_tac.rewrites.selection import Selection
from tflite_tac.rewrites.sweep import sweepers_for

Site = tuple[int, int]
"""A subgraph, and an op's position in it."""

_MAX_ROUNDS = 4
# A trial judges the whole model, so a larger model gets fewer trials, each of more changes.
_TRIAL_BUDGET_OPS = 20_000
_MIN_TRIALS = 2


def improve(start: Candidate, rules: Selection) -> Candidate:
    """It goes on until a round finds nothing, so rewriting the result changes nothing."""
    best = start
    for _ in range(_MAX_ROUNDS):
        found = _Round(best, rules).best()
        if not found.beats(best):
            break
        best = found
    return best


class _Round:
    def __init__(self, start: Candidate, rules: Selection) -> None:
        self.start = start
        self.sweepers = sweepers_for(start.forecast, rules)
        self.sweeps = [sweeper.sweep(()) for sweeper in self.sweepers]
        # Trials only take changes back, so what no rule could mend is not tried again.
        self.spared = [
            set(range(len(sweeper.subgraph.ops))) - swept.applied.keys()
            for sweeper, swept in zip(self.sweepers, self.sweeps, strict=True)
        ]
        self.current = start.after(self.sweeps)
        ops = sum(len(swept.sources) for swept in self.sweeps)
        self.trials = max(_MIN_TRIALS, _TRIAL_BUDGET_OPS // max(ops, 1))

    def best(self) -> Candidate:
        unfinished, optional = self._doubtful_groups()
        for batch in _batches(unfinished, (self.trials + 1) // 2):
            self._try_without(batch)
        for batch in _batches(optional, self.trials):
            self._try_without(batch)
        # Part of a group may pay though the rest leads nowhere.
        for group in unfinished:
            for subgraph, op in group if len(group) > 1 else ():
                if self.trials > 0 and op in self.sweeps[subgraph].applied:
                    self._try_without([(subgraph, op)])
        return self.current

    def _doubtful_groups(self) -> tuple[list[list[Site]], list[list[Site]]]:
        """The groups that leave refused ops behind, and the others that may not be needed."""
        unfinished, optional = [], []
        forecast = self.current.forecast
        hazardous = {(h.subgraph, op) for h in self.start.forecast.hazards for op in h.ops}
        for index, (sweeper, swept) in enumerate(zip(self.sweepers, self.sweeps, strict=True)):
            usable = forecast.usable[index][0]
            failing = {source for source, ok in zip(swept.sources, usable, strict=True) if not ok}
            whole = forecast.target.cpu not in forecast.assignments[index]
            # Neighbours change together or not at all, because their glue cancels only then.
            for group in connected(self.start.forecast.tables[index].predecessors, swept.applied):
                sites = [(index, op) for op in group]
                if not failing.isdisjoint(group):
                    unfinished.append(sites)
                elif hazardous.isdisjoint(sites) and (
                    not whole or sweeper.troubled.isdisjoint(group)
                ):
                    optional.append(sites)
        return unfinished, optional

    def _try_without(self, sites: list[Site]) -> None:
        self.trials -= 1
        spared, sweeps = list(self.spared), list(self.sweeps)
        for index in {subgraph for subgraph, _ in sites}:
            spared[index] = spared[index] | {op for subgraph, op in sites if subgraph == index}
            sweeps[index] = self.sweepers[index].sweep(spared[index])
        without = self.start.after(sweeps)
        if not self.current.beats(without):
            self.spared, self.sweeps, self.current = spared, sweeps, without


def _batches(groups: list[list[Site]], most: int) -> list[list[Site]]:
    size = -(-len(groups) // max(most, 1)) or 1
    return [
        [site for group in groups[first : first + size] for site in group]
        for first in range(0, len(groups), size)
    ]
