PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
# tests/conftest.py groups and orders the tests.
PARALLEL = -n $(JOBS) --dist loadgroup --no-loadscope-reorder

# The GPU targets run on $(PYTHON) if it has CuPy, and then install nothing; else on $(VENV).
HAS_CUPY = $(shell $(PYTHON) -c 'from importlib.util import find_spec; print(find_spec("cupy") or "")')
# At the time limit it is interrupted, so that pytest still reports what has run.
GPU_PYTHON = PYTHONPATH=$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH} \
	timeout --foreground --verbose --signal INT --kill-after 15 450 $(if $(HAS_CUPY),$(PYTHON),$(BIN)/python)
# nproc would obey OMP_NUM_THREADS.
GPU_JOBS ?= $(shell env -u OMP_NUM_THREADS nproc)

.PHONY: run test test-quick test-py314 mutants test-gpu lint format bench bench-peers bench-gpu gpu env env-py314 clean

run: $(VENV)/with-scipy
	$(BIN)/python examples/conjugate_gradient.py $(ARGS)

test: env
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-quick: $(VENV)/extra-test
	$(BIN)/pytest -q $(PARALLEL) --quick $(ARGS)

# Python 3.14 delivers Ctrl-C at more points than 3.11. If it is not installed, micromamba fetches it.
# Workers are slow to start, so only the tests that interrupt or supervise them are repeated there.
# It also gets a newer NumPy than 3.11 can, and conda's build lacks some system calls.
PY314_TESTS := -k '(not process or ctrl_c or interrupt) and not (numpy_api and cuda)' \
	tests/guarantees tests/handles tests/batching tests/hosting tests/simulation \
	$(addprefix tests/placement/test_,interrupts.py supervision.py worker_lifetime.py) \
	$(addprefix tests/numpy_api/test_,argument_forms.py numpy_functions.py) \
	tests/sharing/test_shared_lifetime.py tests/recordings/test_changing_sources.py \
	tests/checkpoints/test_save_is_one_state.py tests/backends/test_interrupted_calls.py tests/backends/test_forks.py
PY314 := $(VENV)-3.14

test-py314: env-py314
	$(PY314)/bin/python -m pytest $(PARALLEL) $(PY314_TESTS) $(ARGS)

env-py314: $(PY314)/extra-test

$(PY314)/extra-test: pyproject.toml | $(PY314)/bin/python
	$(PY314)/bin/python -m pip install -q -e '.[test]'
	@touch $@

$(PY314)/bin/python:
	python3.14 -m venv $(PY314) 2>/dev/null || \
		micromamba create -q -y -p $(abspath $(PY314)) -c conda-forge python=3.14 pip

mutants: $(VENV)/installed
	$(BIN)/python tests/mutants/run_mutants.py $(ARGS)

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tensact
	$(BIN)/lint-imports

format: env
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: $(VENV)/extra-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-peers: $(VENV)/extra-peers
	$(BIN)/python benchmarks/peers.py $(ARGS)

# Compiling kernels takes most of the time, so each core runs a shard. That needs no pytest plugin.
test-gpu: gpu
	@$(GPU_PYTHON) tests/cuda/require_gpu.py tests
	@$(MAKE) --no-print-directory --keep-going --output-sync -j $(GPU_JOBS) \
		$(addprefix gpu-shard-,$(shell seq $(GPU_JOBS)))

gpu-shard-%:
	@$(GPU_PYTHON) -m pytest -q -m gpu --shard $* $(GPU_JOBS) $(ARGS)

bench-gpu: gpu
	$(GPU_PYTHON) benchmarks/gpu.py $(ARGS)

# Stops if there is no GPU.
gpu:
	@$(if $(HAS_CUPY),,$(MAKE) --no-print-directory $(VENV)/extra-test $(VENV)/extra-cuda13)
	@$(GPU_PYTHON) tests/cuda/require_gpu.py driver
	@$(if $(HAS_CUPY),,$(MAKE) --no-print-directory $(VENV)/extra-toolkit)

env: $(VENV)/extra-dev

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each target installs only what it needs.
$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/with-scipy: $(VENV)/installed
	$(BIN)/python -m pip install -q 'scipy>=1.13'
	@touch $@

$(VENV)/extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	@touch $@

clean:
	rm -rf $(VENV) $(PY314) build dist *.egg-info
