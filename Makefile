PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# A strict editable install links each source file, so it is redone when their list changes.
SOURCES := $(sort $(shell find api actors backends tensors -name '*.py'))
LINKED := $(VENV)/linked-$(firstword $(shell echo $(SOURCES) | cksum))

.PHONY: run test lint format bench env clean

run: env
	$(BIN)/python examples/conjugate_gradient.py $(ARGS)

test: env
	$(BIN)/pytest $(ARGS)

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tensact
	$(BIN)/lint-imports

format: env
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: env $(VENV)/extra-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

env: $(LINKED)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(LINKED): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]' --config-settings editable_mode=strict
	@rm -f $(VENV)/linked-*
	@touch $@

$(VENV)/extra-%: pyproject.toml | $(LINKED)
	$(BIN)/python -m pip install -q -e '.[$*]' --config-settings editable_mode=strict
	@touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info
