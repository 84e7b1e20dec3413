PYTHON ?= python3
BIN := .venv/bin
PROPERTY_TESTS := $(sort $(shell grep -r -l -E "^from (hypothesis|tests.seeds) import" --include="test_*.py" tests))

.PHONY: demo test test-long benchmark docs

demo: .venv/demo
	$(BIN)/latewood demo

# The oracles' OpenMP threads would spin against the other test process.
test: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

# The property tests, with more examples and new random ones each time.
test-long: .venv/test
	HYPOTHESIS_PROFILE=long OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal $(PROPERTY_TESTS)

# DATA is the directory of real tables. Without it, only synthetic datasets run.
benchmark: .venv/benchmark
	$(BIN)/python benchmarks/forest.py $(if $(DATA),--data $(DATA))

# Builds the manual and the API reference into site/. A broken link or anchor fails the build.
docs: .venv/docs
	$(BIN)/mkdocs build

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/demo: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[demo]"
	touch $@

.venv/test .venv/benchmark .venv/docs: .venv/%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[serve,cluster,database,export,delta]" --group $*
	touch $@
