PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint test-cluster soak bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp per extra, so that each target installs what it needs, once.
.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

demo: $(VENV)/.has-demo
	$(BIN)/python examples/train_imagefolder.py

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-cluster: $(VENV)/.has-test
	$(BIN)/python -m pytest -m cluster

soak: $(VENV)/.has-test
	$(BIN)/python -m pytest -m soak -s

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)
