"""The search, on predicates that need no runtime."""

import pytest

from tflite_tac.diagnosis.shrink import shrinking


def halves(ops):
    return [ops[: len(ops) // 2], ops[len(ops) // 2 :]] if len(ops) > 1 else [ops]


def smallest(count, shows):
    asked = []

    def counting(ops):
        asked.append(ops)
        return shows(set(ops))

    ops = list(range(count))
    return [ops, *shrinking(ops, counting, halves)][-1], len(asked)


@pytest.mark.parametrize("needed", [[0], [999], [499, 500], [3, 400, 401, 977]])
def test_it_finds_the_ops_that_are_needed_in_few_trials(needed):
    found, trials = smallest(1000, lambda ops: ops >= set(needed))
    assert found == needed
    assert trials <= 22 * len(needed)


def test_the_first_of_several_faults_remains():
    assert smallest(100, lambda ops: bool(ops & {17, 40, 90}))[0] == [17]


def test_an_op_is_dropped_once_another_no_longer_needs_it():
    assert smallest(4, lambda ops: 1 in ops and (3 in ops or 0 not in ops))[0] == [1]


def test_it_gives_up_on_a_sum_of_many_small_errors():
    found, trials = smallest(1000, lambda ops: len(ops) > 900)
    assert len(found) > 900
    assert trials < 40
