PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The release that the tests are run with. Any from 2.11 works: make test TORCH=torch==2.11.0
TORCH ?= torch==2.13.0

.PHONY: demo test lint benchmarks

demo: $(VENV)/installed
	$(BIN)/python examples/quickstart.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: $(VENV)/installed
	$(BIN)/python -m benchmarks

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
