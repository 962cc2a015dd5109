PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Why is the sky blue?

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PARALLEL := $(BIN)/pytest --numprocesses 2 --dist loadfile
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard csrc/*)

.PHONY: run test test-slow test-vllm test-gpu lint

run: $(VENV)/.run
	$(BIN)/kvferry generate "$(PROMPT)"

test: $(VENV)/.test
	$(PARALLEL)

test-slow: $(VENV)/.fabrics
	$(PARALLEL) -m "slow and not vllm"

# Needs a `vllm` executable on PATH, or named by KVFERRY_VLLM.
test-vllm: $(VENV)/.test
	$(BIN)/pytest -m vllm

test-gpu: $(VENV)/.fabrics
	$(BIN)/pytest -m gpu

lint: $(VENV)/.fabrics
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m kvferry.native.cuda.kernel

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: $(SOURCES) | $(BIN)/python
	$(INSTALL) --editable ".[hf]"
	touch $@

$(VENV)/.test: $(SOURCES) | $(BIN)/python
	$(INSTALL) --editable ".[serve,test]"
	touch $@ $(VENV)/.run

$(VENV)/.fabrics: $(VENV)/.test
	$(INSTALL) --editable ".[cuda,nixl,ucx,lint]"
	touch $@
