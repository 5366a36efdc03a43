PYTHON ?= python3
BIN := .venv/bin

.PHONY: env serve demo test
env: .venv/installed

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements-dev.txt --editable ".[engine]"
	touch $@

serve: env
	$(BIN)/reprefix serve $(ARGS)

demo: env
	$(BIN)/reprefix demo $(ARGS)

test: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest
