PYTHON ?= python3
# Test processes. Two judges would disturb each other on one GPU.
JOBS ?= $(if $(wildcard /dev/nvidiactl),0,2)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: setup run test lint

setup: .venv/tools-installed

run: .venv/installed
	@exec $(BIN)/kernelhub up $(if $(PORT),--port $(PORT)) $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses=$(JOBS) --dist=loadfile --no-loadscope-reorder $(ARGS)

lint: setup
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	KERNELHUB_HOME=.mypy_cache/home $(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("KernelHub needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/tools-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[test]'
	@touch .venv/installed $@
