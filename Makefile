PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup serve test test-installs lint

setup: .venv/.installed

.venv/.installed: pyproject.toml integrations/langchain/pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]' --editable integrations/langchain
	@# The tests read only its chat templates, so it needs none of its dependencies.
	$(BIN)/pip install --constraint constraints.txt --no-deps trl
	touch $@

# For example: make serve ARGS='HuggingFaceTB/SmolLM2-135M-Instruct --port 8080'
serve: setup
	$(BIN)/logitgate serve $(ARGS)

test: setup
	$(BIN)/pytest

test-installs: setup
	$(BIN)/pytest tests/installs

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
