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
	PATH="$(abspath $(BIN)):$$PATH" PYTHONWARNINGS="ignore:IProgress,ignore::FutureWarning" \
		jupyter execute --inplace notebooks/*.ipynb

benchmark: $(VENV)/.has-benchmark
	$(BIN)/python benchmarks/step.py

# The GPU tests, the benchmark, and the full-size model: of van Hateren scenes if the data root has them.
SCENES = $(if $(wildcard $(or $(EAVAE_DATA),data)/vanhateren/*.im[lc]),vanhateren,photos)
gpu: $(VENV)/.has-test $(VENV)/.has-benchmark
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no CUDA device.')"
	$(BIN)/python -m pytest tests/training/test_gpu.py
	$(BIN)/python benchmarks/step.py --device cuda
	$(BIN)/python cli.py svi --model gamma-laplace --data $(SCENES) --preset full --device cuda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp per set of extras, so that each target installs only what it needs, once.
$(VENV)/.has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
