from scripts import rule_table


def test_the_table_of_rules_is_current():
    assert rule_table.PAGE.read_text(encoding="utf-8") == rule_table.page_text()
