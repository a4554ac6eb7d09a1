PYTHON ?= python3
VENV ?= .venv
# The release that the tests and the figures in docs/ were run on.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
WORKERS ?= 2
# Checks the page's JavaScript and CSS. Only `make lint` and `make format` need Node.
BIOME ?= npx --yes @biomejs/biome@2.6.12

.PHONY: demo test test-slow test-oldest test-trl test-old-trl test-gpu lint format benchmark

demo: $(VENV)/ready
	$(BIN)/metricsbus demo

test: $(VENV)/ready
	$(BIN)/pytest -n $(WORKERS)

test-slow: $(foreach name,deepspeed unsloth stack-0.22 stack-1.14,$(VENV)/overlays/$(name)/ready)
	$(BIN)/pytest -n $(WORKERS) -m slow

# GPU_PYTHON may be any Python that has a CUDA build of torch, our dependencies and pytest. Nothing is installed into it.
GPU_PYTHON ?= $(BIN)/python
test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(VENV)/ready)
	status=0; $(GPU_PYTHON) -m pytest -m gpu -n $(WORKERS) -rA --show-capture=stdout tests/gpu || status=$$?; \
		$(GPU_PYTHON) -m tests.benchmarks.gpu && exit $$status

# Every dependency at its lower bound in pyproject.toml, torch included, in an environment of its own.
test-oldest: $(VENV)/oldest/ready
	$(VENV)/oldest/bin/pytest -n $(WORKERS) -m "not slow and not gpu and not trl_latest"

# The stock trainers on another release of TRL, as in `make test-trl TRL=1.12.0`.
TRL ?= 1.9.0
test-trl: $(VENV)/overlays/trl-$(TRL)/ready
	PYTHONPATH=$(abspath $(<D)) $(BIN)/pytest -n $(WORKERS) -m "not slow and not trl_latest" tests/bus

# A supported release before 1.9, alone and under Unsloth, as in `make test-old-trl TRL=0.24.0`.
OLD_STACK = $(abspath $(VENV)/overlays/trl-$(TRL)):$(abspath $(VENV)/overlays/stack-0.22)
test-old-trl: $(foreach name,trl-$(TRL) stack-0.22 unsloth,$(VENV)/overlays/$(name)/ready)
	PYTHONPATH=$(OLD_STACK) $(BIN)/pytest tests/stacks/old_trl.py
	PYTHONPATH=$(OLD_STACK):$(abspath $(VENV)/overlays/unsloth) $(BIN)/pytest tests/stacks/real_unsloth.py

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIOME) ci --error-on-warnings

format: $(VENV)/ready
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIOME) check --write

benchmark: $(VENV)/ready
	$(BIN)/python -m tests.benchmarks

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" uv
	$(INSTALL) --python $(BIN)/python --editable ".[dev]"
	touch $@

$(VENV)/oldest/ready: tests/oldest/tools.txt $(VENV)/ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	grep -oE '[a-z-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' >$(@D)/bounds.txt
	$(INSTALL) --python $(@D)/bin/python --constraint $(@D)/bounds.txt --editable ".[all]" --requirement $<
	touch $@

# An overlay holds packages that only some tests put on their path. They import little of it, so it is not compiled.
$(VENV)/overlays/deepspeed/ready: PACKAGES = deepspeed==0.20.3 einops hjson msgpack ninja py-cpuinfo
$(VENV)/overlays/unsloth/ready: PACKAGES = unsloth==2026.10.9 unsloth-zoo==2026.10.9
# The pins of Unsloth's notebooks, and a recent stack that Unsloth takes.
$(VENV)/overlays/stack-0.22/ready: PACKAGES = trl==0.22.2 transformers==4.56.2 huggingface-hub==0.35.3 \
	tokenizers==0.22.1 datasets==4.3.0
$(VENV)/overlays/stack-1.14/ready: PACKAGES = trl==1.14.2 transformers==5.17.0 huggingface-hub==1.33.0 datasets==4.7.0
$(VENV)/overlays/trl-%/ready: PACKAGES = trl==$(TRL)
$(VENV)/overlays/%/ready: $(VENV)/ready
	rm -rf $(@D)
	DS_BUILD_OPS=0 $(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(@D) $(PACKAGES)
	touch $@
