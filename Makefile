PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
BIN := $(VENV)/bin

# Containers often set it. Then each of the tests' many processes would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-libraries test-oldest test-cluster wheels test-gpu soak bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp per extra, so that each target installs what it needs, once.
.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo.py

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Pillow's versions resize in different ways, so the fast paths are tested on the oldest too.
$(VENV)/old-pillow: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@/site-packages pillow==11.0.0

test-libraries: $(VENV)/.has-libraries $(VENV)/old-pillow
	PYTHONPATH=$(abspath $(VENV))/old-pillow/site-packages $(BIN)/python -m pytest tests/fast
	$(BIN)/python -m pytest -m libraries --numprocesses 2 --dist loadfile

# Each `"name>=version",` among the required packages becomes `name==version`.
OLDEST = $(shell sed -n '/^dependencies/,/^]/s/^ *"\([a-z]*\)>=\([0-9.]*\)",/\1==\2/p' pyproject.toml)

.venv-oldest/.has-test: pyproject.toml
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --editable '.[test]' $(OLDEST)
	touch $@

test-oldest: .venv-oldest/.has-test
	.venv-oldest/bin/python -m pytest --numprocesses 2 --dist loadfile \
		tests/net tests/payload tests/stored tests/torch_compat tests/trainer tests/usercode

test-cluster: $(VENV)/.has-cluster
	$(BIN)/python -m pytest -m cluster

# All that test-gpu needs besides torch and torchvision, for a machine that has no network.
GPU_PYTHON_VERSION ?= $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
DOWNLOAD = $(PYTHON) -m pip download --quiet --dest wheels --only-binary :all: \
	--python-version $(GPU_PYTHON_VERSION)

wheels:
	rm -rf wheels
	$(DOWNLOAD) cloudpickle cryptography hypothesis msgspec psutil pytest pytest-timeout pyzmq tblib \
		tqdm wrapt exceptiongroup tomli
	$(DOWNLOAD) --no-deps rpcdataloader scikit-image torchdata

# In a folder of any other name, a loader would take them for its user's code and send them.
GPU_PACKAGES := $(CURDIR)/.gpu-packages/site-packages

test-gpu: export PYTHONPATH := $(CURDIR):$(GPU_PACKAGES)
test-gpu:
	@$(PYTHON) -c 'import sys, torch, torchvision; torch.cuda.is_available() or sys.exit("test-gpu needs a CUDA GPU, and torch finds none.")'
	@test -d wheels || $(MAKE) wheels
	rm -rf .gpu-packages
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target $(GPU_PACKAGES) wheels/*.whl
	$(PYTHON) -m pytest -m gpu $(wildcard tests/*/test_cuda*.py tests/*/*/test_cuda*.py)
	$(PYTHON) examples/train_imagefolder.py
	$(PYTHON) -m benchmarks gpu --rounds 3 --seconds 4

soak: $(VENV)/.has-test
	$(BIN)/python -m pytest -m soak -s
	TEST_FRESH_PROCESSES=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)
