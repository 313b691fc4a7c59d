PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint bench

demo: $(VENV)/.product
	$(BIN)/tallyveil demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.sampler
	$(BIN)/python -m benchmarks.rhode_island
	$(BIN)/python -m benchmarks.methods
	$(BIN)/python -m benchmarks.classical
	$(BIN)/python -m benchmarks.coarsening
	$(BIN)/python -m benchmarks.suppression
	$(BIN)/python -m benchmarks.records
	$(BIN)/python -m benchmarks.european
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.coverage
	$(BIN)/python -m benchmarks.posterior regression synthetic
	$(BIN)/python -m benchmarks.sums
	$(BIN)/python -m benchmarks.cell_key_attack
	$(BIN)/python -m benchmarks.request_attack
	$(BIN)/python -m benchmarks.risk advantage
	$(BIN)/python -m benchmarks.corrections

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
