"""The list of rules as a whole."""

from pathlib import Path

import pytest

from scripts import rule_table
from tflite_tac.rewrites.rule import by_name, rule
from tflite_tac.rewrites.rules import RULES


def test_the_table_of_rules_is_current():
    assert rule_table.PAGE.read_text(encoding="utf-8") == rule_table.page_text()


def test_some_test_names_each_rule():
    tests = "".join(path.read_text("utf-8") for path in Path(__file__).parent.rglob("*.py"))
    assert [name for name in RULES if f'"{name}"' not in tests] == []


def test_a_second_rule_can_not_take_a_name():
    first = next(iter(RULES.values()))
    with pytest.raises(KeyError, match="two rules"):
        by_name([first, rule(first.name)(first.propose)])


def test_a_rule_can_name_only_ops_and_hazards_that_exist():
    with pytest.raises(KeyError, match="there is no op PADD"):
        rule("any", "PAD PADD")
    with pytest.raises(KeyError, match="mends pad-rank-5, which is no hazard"):
        rule("any", "PAD", mends="pad-rank-3 pad-rank-5")
