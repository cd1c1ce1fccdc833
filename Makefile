PYTHON ?= python3
BIN := .venv/bin
# Without bytecode on disk, every start of the command compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: example demo test test-slow test-all lint kafka bench bench-kafka bench-join bench-kept bench-explain bench-serve bench-spark bench-sql bench-stores simulate soak

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.base: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --editable '.[$*]'
	touch $@

# A peer in the benchmarks. Its RocksDB binding has no build for Python 3.15.
.venv/quix/.ready: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python 3.14 $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) 'quixstreams>=3.28'
	touch $@

# Likewise.
.venv/connectorx/.ready: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python 3.14 $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) connectorx polars pyarrow
	touch $@

example: .venv/.base
	$(BIN)/r2stream run examples/deliveries.csv --time ts --by city --window 1d

demo: .venv/.base
	$(BIN)/r2stream demo

test: .venv/.dev
	$(BIN)/pytest -m 'not slow' --numprocesses auto --maxprocesses 4 --dist loadfile

# Simulations have a scripted clock, so they can share the machine. The others cannot.
test-slow: .venv/.dev
	$(BIN)/pytest -m slow --numprocesses auto --maxprocesses 4 tests/simulation
	$(BIN)/pytest -m slow --ignore tests/simulation

test-all: test test-slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

kafka: .venv/.base
	$(BIN)/python -m tests.support.broker

bench: .venv/.bench
	$(BIN)/python -m benchmarks.library
	$(BIN)/python -m benchmarks.baselines
	$(BIN)/python -m benchmarks.files

bench-kafka bench-join: .venv/quix/.ready
bench-sql: .venv/connectorx/.ready
bench-kafka bench-join bench-kept bench-explain bench-serve bench-spark bench-sql bench-stores: bench-%: .venv/.bench
	$(BIN)/python -m benchmarks.$*

simulate: .venv/.dev
	$(BIN)/python -m tests.simulation --crashes 10000
	$(BIN)/python -m tests.simulation.incidents
	$(BIN)/python -m tests.simulation.peeking
	$(BIN)/python -m tests.simulation.slices
	$(BIN)/python -m benchmarks.simulations

soak: .venv/.dev
	$(BIN)/python -m benchmarks.soak
