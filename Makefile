# Each target sets up what it needs in .venv. For another: make PYTHON=python3.14 VENV=.venv-3.14
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: run test lint docs gpu-emulated clean

run: $(VENV)/installed
	$(BIN)/refnn conform
	$(BIN)/python examples/digits.py

test: $(VENV)/installed
	$(BIN)/pytest
	$(BIN)/refnn conform --fail-on-deprecation

lint: $(BIN)/tox
	$(BIN)/tox -e lint

gpu-emulated: $(BIN)/tox
	$(BIN)/tox -e gpu-emulated

docs: $(BIN)/tox
	$(BIN)/tox -e docs

clean:
	rm -rf $(VENV) .venv-newest .tox .emulator_cache build dist *.egg-info

$(VENV)/installed: setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[test]'
	@touch $@

$(BIN)/tox: | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check tox

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("refnn needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
