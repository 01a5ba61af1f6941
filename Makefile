PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint docs notebooks benchmark gpu

run: $(VENV)/.has-base
	$(BIN)/python cli.py svi --model gamma-laplace --twin

test: $(VENV)/.has-test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Any warning fails the build.
docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build --fail-on-warning --keep-going --quiet --conf-dir docs . build/docs

# Run them all again, and save their outputs.
notebooks: $(VENV)/.has-test
	PATH="$(abspath $(BIN)):$$PATH" TQDM_DISABLE=1 \
		PYTHONWARNINGS="ignore:IProgress,ignore::FutureWarning,ignore:Refinement did not converge" \
		jupyter execute --inplace notebooks/*.ipynb

benchmark: $(VENV)/.has-benchmark
	$(BIN)/python benchmarks/step.py

# The GPU tests, and then one table of times beside the CPU's. DEVICE=cpu makes only the table, at a small size.
DEVICE ?= cuda
GPU_TESTS = $(if $(filter cpu,$(DEVICE)),,tests/training/test_gpu.py $(wildcard tests/*/test_on_a_device.py))
gpu: $(VENV)/.has-test
	$(if $(GPU_TESTS),$(BIN)/python -m pytest $(GPU_TESTS);) tests=$$?; \
		$(BIN)/python benchmarks/gpu.py --device $(DEVICE) && exit $$tests

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp per set of extras, so that each target installs only what it needs, once.
$(VENV)/.has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
