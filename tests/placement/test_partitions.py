import random

import pytest

from tflite_tac.placement.partitions import subsets


def by_sweeping(predecessors, kinds):
    """The runtime's procedure, step by step."""
    placed, groups = set(), []

    def ready():
        return [
            n for n, before in enumerate(predecessors) if n not in placed and placed >= set(before)
        ]

    while ready():
        kind, group = kinds[ready()[0]], []
        while joining := [node for node in ready() if kinds[node] == kind]:
            placed.update(joining)
            group += joining
        groups.append(sorted(group))
    return groups


@pytest.mark.parametrize("kind_count", [1, 2, 3])
def test_subsets_are_the_runtimes(kind_count):
    rng = random.Random(kind_count)
    for size in [*range(15)] * 20:
        predecessors = [rng.sample(range(n), min(n, rng.randrange(3))) for n in range(size)]
        kinds = [rng.randrange(kind_count) for _ in range(size)]
        assert subsets(predecessors, kinds) == by_sweeping(predecessors, kinds)


def test_nodes_may_be_listed_before_their_predecessors():
    assert subsets([[2], [], [1], [0]], [0, 0, 1, 0]) == [[1], [2], [0, 3]]
