"""The CI gate: its settings, its budgets and baselines, and the forms of its result."""
