"""Decide which of the possible changes to keep.

Many changes only pay together, as when three blockers stand between two partitions. So make them
all, then take back each that the model is no worse without.
"""

from tflite_tac.placement.partitions import connected
from tflite_tac.rewrites.candidate import Candidate
from tflite_tac.rewrites.passes.legalize import joined, subgraph_passes
from tflite_tac.rewrites.passes.result import Site
from tflite_tac.rewrites.selection import Selection

_MAX_ROUNDS = 4
# A trial judges the whole model, so a larger model gets fewer trials, each of more changes.
_TRIAL_BUDGET_OPS = 20_000
_MIN_TRIALS = 2


def improve(start: Candidate, rules: Selection) -> Candidate:
    """The best model that a few rounds of changes lead to; `start` itself if none is better."""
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
        self.passes = subgraph_passes(start.forecast, rules)
        self.parts = [each.run() for each in self.passes]
        # Trials only take changes back, so what no rule could mend is not tried again.
        self.skipped = [
            set(range(len(each.subgraph.ops))) - part.applied.keys()
            for each, part in zip(self.passes, self.parts, strict=True)
        ]
        self.current = start.after(joined(start.forecast.model, self.parts))
        ops = sum(len(part.sources) for part in self.parts)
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
                if self.trials > 0 and op in self.parts[subgraph].applied:
                    self._try_without([(subgraph, op)])
        return self.current

    def _doubtful_groups(self) -> tuple[list[list[Site]], list[list[Site]]]:
        """The groups that leave refused ops behind, and the others that may not be needed."""
        unfinished, optional = [], []
        forecast = self.current.forecast
        hazardous = {(h.subgraph, op) for h in self.start.forecast.hazards for op in h.ops}
        for index, (each, part) in enumerate(zip(self.passes, self.parts, strict=True)):
            usable = forecast.usable[index][0]
            failing = {source for source, ok in zip(part.sources, usable, strict=True) if not ok}
            whole = forecast.target.cpu not in forecast.assignments[index]
            # Neighbours change together or not at all, because their adapter ops cancel only then.
            for group in connected(self.start.forecast.tables[index].predecessors, part.applied):
                sites = [(index, op) for op in group]
                if not failing.isdisjoint(group):
                    unfinished.append(sites)
                elif hazardous.isdisjoint(sites) and (not whole or each.illegal.isdisjoint(group)):
                    optional.append(sites)
        return unfinished, optional

    def _try_without(self, sites: list[Site]) -> None:
        self.trials -= 1
        skipped, parts = list(self.skipped), list(self.parts)
        for index in {subgraph for subgraph, _ in sites}:
            skipped[index] = skipped[index] | {op for subgraph, op in sites if subgraph == index}
            parts[index] = self.passes[index].run(skipped[index])
        without = self.start.after(joined(self.start.forecast.model, parts))
        if not self.current.beats(without):
            self.skipped, self.parts, self.current = skipped, parts, without


def _batches(groups: list[list[Site]], most: int) -> list[list[Site]]:
    size = -(-len(groups) // max(most, 1)) or 1
    return [
        [site for group in groups[first : first + size] for site in group]
        for first in range(0, len(groups), size)
    ]
