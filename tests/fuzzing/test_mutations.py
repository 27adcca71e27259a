"""A quick, seeded sample of what scripts/fuzz.py does at length."""

import random
from functools import cache

import pytest

from tests.fuzzing.mutations import exercise, mutate_bytes, mutate_graph, seed_files

seeds = cache(lambda: seed_files(1))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_graph])
def test_a_damaged_model_gives_a_result_or_a_model_error(mutate, seed):
    rng = random.Random(seed)
    results = [exercise(mutate(data, rng)) for data in seeds()[seed::2]]
    # About a quarter of the byte mutants get past the reader; with none, nothing else is tried.
    assert len(results) / 10 < sum(results) < len(results) + (mutate is mutate_graph)
