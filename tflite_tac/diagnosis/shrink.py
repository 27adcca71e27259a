"""Delta debugging: drop ever smaller runs of ops, as long as the rest still shows the fault."""

from collections.abc import Callable, Iterator, Sequence

Ops = Sequence[int]

# A fault that needs more separate runs of ops than this is the sum of many small errors.
MOST_RUNS = 12


def shrinking(
    ops: Ops, shows: Callable[[Ops], bool], halves: Callable[[Ops], list[Ops]]
) -> Iterator[Ops]:
    """Ever smaller sets that show the fault. No single op can be dropped from the last one,
    unless the fault is spread over many.

    Later ops are dropped first, so that the first of several faults remains.
    """
    runs = [ops]
    while len(runs) <= MOST_RUNS:
        finer = [half for run in runs for half in halves(run)]
        kept = finer
        for run in reversed(finer):
            others = [each for each in kept if each is not run]
            if others and shows(rest := [op for each in others for op in each]):
                kept = others
                yield rest
        if len(kept) == len(finer) == len(runs):
            return
        runs = kept
