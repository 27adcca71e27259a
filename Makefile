# Each target makes the virtual environment that it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint generate

demo: .venv/.core
	@mkdir -p build
	$(BIN)/tflite-tac annotate examples/demo.tflite -o build/demo.tflite

test: .venv/.test
	$(BIN)/pytest -q -n auto $(PYTEST_ARGS)

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Only for maintainers: all that this writes is committed.
generate: .venv/.test
	$(BIN)/python -m scripts.make_report_schema
	$(BIN)/python -m scripts.supported_ops
	$(BIN)/python -m scripts.rule_table
	$(BIN)/python -m scripts.make_schema_table
	$(BIN)/python examples/make_demo_model.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e .
	@touch $@

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e '.[$*]'
	@touch $@
