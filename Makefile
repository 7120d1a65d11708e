PYTHON ?= python3
BIN := .venv/bin
WINDOWS := .venv/windows
WINDOWS_TESTS ?= tests/lang tests/ir tests/codegen tests/runtime
QUICK_TESTS ?= tests/ir tests/schedule tests/control tests/state/test_programs.py \
	tests/runtime/test_calls.py tests/fuzz -k 'not whole_language'

.PHONY: demo quick test test-windows bench gpu tutorials

demo: .venv/.installed
	$(BIN)/python -m benchmarks.demo

# The IR, the scheduler, loops, state and random programs, for everyday work.
quick: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/python -m pytest -q -n 2 $(QUICK_TESTS)

test: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m pytest -q -n 2

# Needs wine and micromamba. NumPy needs Microsoft's C runtime, which comes with this Python.
# Later Pythons ask WMI about the machine, which Wine cannot answer.
# Its output must be a pipe or a terminal.
test-windows: SHELL := bash -o pipefail
test-windows: $(WINDOWS)/.installed
	WINEPREFIX=$(abspath $(WINDOWS))/prefix WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d" \
		wine $(WINDOWS)/python/python.exe -m pytest -q $(WINDOWS_TESTS) </dev/null 2>&1 | cat

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks.race $(RACE)

gpu: .venv/.installed-test .venv/.installed-bench
	TDSL_TEST_GPU=1 $(BIN)/python -m pytest -q tests/gpu
	$(BIN)/python -m benchmarks.gpu $(RACE)

tutorials: .venv/.installed-test
	$(BIN)/python -m tutorials.execute

$(WINDOWS)/.installed: pyproject.toml | $(BIN)/python
	micromamba create --yes --quiet --channel conda-forge --platform win-64 \
		--prefix $(abspath $(WINDOWS))/python python=3.11
	$(BIN)/python -m pip install -q --upgrade --only-binary :all: --platform win_amd64 \
		--python-version 3.11 --target $(WINDOWS)/python/Lib/site-packages \
		numpy llvmlite numba ml_dtypes rich pytest hypothesis mpmath colorama scipy
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
