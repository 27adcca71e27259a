"""The list of rules as a whole."""

import pytest

from scripts import rule_table
from tests.rewrites.cases import (
    declared,
)
from tests.rewrites.harness import (
    rewritten,
)
from tflite_tac.rewrites.rules import RULES


def test_the_table_of_rules_is_current():
    assert rule_table.PAGE.read_text(encoding="utf-8") == rule_table.page_text()


@pytest.mark.parametrize("name", RULES)
def test_the_rule_fires_on_a_case_and_declines_another(name):
    firing, declining = declared()
    assert name in firing, "add a test with @fires to the test file of the rule's module"
    assert name in declining, "add a test with @declines, or a row to declines_ops"
    model, options = firing[name][0].drawn(0)
    forced = {
        key: value
        for key, value in options.items()
        if key not in ("inputs", "tolerance", "stand_in")
    }
    assert name in rewritten(model, rule=name, **forced).rules
