PYTHON ?= python3
VENV ?= .venv
# The release that the tests and the figures in docs/ were run on.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
WORKERS ?= 2

.PHONY: demo test test-slow test-oldest test-gpu lint format benchmark

demo: $(VENV)/ready
	$(BIN)/metricsbus demo

test: $(VENV)/ready
	$(BIN)/pytest -n $(WORKERS)

test-slow: $(VENV)/ready
	$(BIN)/pytest -m slow

# GPU_PYTHON may be any Python that has a CUDA build of torch, our dependencies and pytest. Nothing is installed into it.
GPU_PYTHON ?= $(BIN)/python
test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(VENV)/ready)
	status=0; $(GPU_PYTHON) -m pytest -m gpu -n $(WORKERS) -rA --show-capture=stdout tests/gpu || status=$$?; \
		$(GPU_PYTHON) -m tests.benchmarks.gpu && exit $$status

# The oldest releases that pyproject.toml allows, laid over the environment rather than into it.
test-oldest: $(VENV)/oldest-trl/ready $(VENV)/oldest-transformers/ready
	PYTHONPATH=$(abspath $(VENV)/oldest-trl) $(BIN)/pytest -m "not slow and not trl_latest" tests/bus
	PYTHONPATH=$(abspath $(VENV)/oldest-transformers) $(BIN)/pytest \
		tests/bus/test_callback.py tests/bus/test_faults.py tests/recording

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/ready
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

benchmark: $(VENV)/ready
	$(BIN)/python -m tests.benchmarks

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[dev]"
	touch $@

$(VENV)/oldest-%/ready: tests/oldest/%.txt $(VENV)/ready
	rm -rf $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --no-deps --target $(@D) --requirement $<
	touch $@
