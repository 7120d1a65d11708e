PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench gpu tutorials

demo: .venv/.installed
	$(BIN)/python -m benchmarks.demo

test: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m pytest -q -n 2

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks.race $(RACE)

gpu: .venv/.installed-test .venv/.installed-bench
	TDSL_TEST_GPU=1 $(BIN)/python -m pytest -q tests/gpu
	$(BIN)/python -m benchmarks.gpu $(RACE)

tutorials: .venv/.installed-test
	$(BIN)/python -m tutorials.execute

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
