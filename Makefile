PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
install = { $(SUDO) apt-get update && $(SUDO) apt-get install --yes --no-install-recommends $(1); } || \
  { echo "The tests need $(firstword $(1)): please install it." >&2; exit 1; }

.PHONY: env serve demo programs test
env: .venv/installed

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements-dev.txt --editable ".[engine]"
	touch $@

serve: env
	$(BIN)/reprefix serve $(ARGS)

demo: env
	$(BIN)/reprefix demo $(ARGS)

# The tests start a Redis of their own, and open the audit's report in a browser.
programs:
	command -v redis-server || command -v valkey-server || $(call install,redis-server)
	command -v chromium || command -v chromium-browser || command -v google-chrome || \
	  $(call install,chromium fonts-dejavu-core)

test: env programs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest
