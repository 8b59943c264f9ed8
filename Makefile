PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup serve test lint

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@# The tests read only its chat templates, so it needs none of its dependencies.
	$(BIN)/pip install --constraint constraints.txt --no-deps trl
	touch $@

# For example: make serve ARGS='HuggingFaceTB/SmolLM2-135M-Instruct --port 8080'
serve: setup
	$(BIN)/logitgate serve $(ARGS)

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
