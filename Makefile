PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: env serve demo redis test
env: .venv/installed

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements-dev.txt --editable ".[engine]"
	touch $@

serve: env
	$(BIN)/reprefix serve $(ARGS)

demo: env
	$(BIN)/reprefix demo $(ARGS)

# The fleet's tests start a server of their own.
redis:
	command -v redis-server || command -v valkey-server || \
	  { $(SUDO) apt-get update && $(SUDO) apt-get install --yes --no-install-recommends redis-server; } || \
	  { echo "Install Redis or Valkey: the tests need its server." >&2; exit 1; }

test: env redis
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest
