PYTHON ?= python3
BIN := .venv/bin
export DO_NOT_TRACK := 1

.PHONY: demo test lint test-all chaos bench

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -q dbt_retl runner integration_tests
	touch $@

demo: .venv/ready
	$(BIN)/dbt-retl demo

test: .venv/ready
	$(BIN)/python -m integration_tests.postgres_server
	$(BIN)/python -m integration_tests.pgbouncer
	$(BIN)/python -m integration_tests.file_servers
	$(BIN)/pytest -q -n auto --dist worksteal

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Also the slow suites: Trino, stand-ins for the cloud warehouses, other dbt versions, orchestrators and a browser.
test-all: test
	$(BIN)/pytest -q -m slow -n auto --dist worksteal

chaos: .venv/ready
	$(BIN)/python -m integration_tests.chaos

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)
