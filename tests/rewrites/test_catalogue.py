"""The list of rules as a whole."""

from pathlib import Path

import pytest

from scripts import rule_table
from tflite_tac.rewrites.rule import RULES, rule


def test_the_table_of_rules_is_current():
    assert rule_table.PAGE.read_text(encoding="utf-8") == rule_table.page_text()


def test_some_test_names_each_rule():
    tests = "".join(path.read_text("utf-8") for path in Path(__file__).parent.rglob("*.py"))
    assert [name for name in RULES if f'"{name}"' not in tests] == []


def test_a_second_rule_can_not_take_a_name():
    first = next(iter(RULES.values()))
    with pytest.raises(AssertionError, match="two rules"):
        rule(first.name)(first.propose)
