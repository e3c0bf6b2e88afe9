PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet -c constraints.txt
# Where the system allows it, Ray runs with no route out: see scripts/sealed.
SEALED ?= $(shell scripts/sealed true 2>/dev/null && echo scripts/sealed)

.PHONY: demo install test test-fast lint generate

demo: $(VENV)/.core
	$(SEALED) $(BIN)/repertory train pendulum-sac --actors 2 --shards 2

install: $(VENV)/.dev

test: $(VENV)/.dev
	scripts/sealed $(BIN)/pytest

test-fast: $(VENV)/.dev
	$(BIN)/pytest -m "not slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	scripts/generate-protos --check

generate: $(VENV)/.dev
	scripts/generate-protos
	$(BIN)/python deploy/grafana/build_dashboard.py > deploy/grafana/dashboards/repertory.json
	$(BIN)/python scripts/generate_reference.py

$(VENV)/.core: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) -e .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(PIP) -e ".[dev]"
	touch $@
