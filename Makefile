PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Why is the sky blue?
SCHEDULES ?= 1000000
SEED ?= 0
PAIRS ?= 4
SECONDS ?= 1200
KVFERRY_SGLANG ?= $(shell command -v sglang)

.DEFAULT_GOAL := run
include tests/native/build.mk

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PARALLEL := $(BIN)/pytest --numprocesses 2 --dist loadfile
SOURCES := pyproject.toml setup.py constraints.txt $(CORE_FILES)
IN_SGLANG := tests/engines/sglang/in_process
CORE_TESTS := core-memory core-simulator core-threads core-fuzzer

.PHONY: run test test-slow test-vllm test-vllm-gpu test-sglang test-sglang-classes test-sglang-gpu test-gpu test-core $(CORE_TESTS) simulate fuzz lint docs

run: $(VENV)/.run
	$(BIN)/kvferry generate "$(PROMPT)"

test: $(VENV)/.test
	$(PARALLEL)

test-slow: $(VENV)/.fabrics
	$(PARALLEL) -m "slow and not vllm and not sglang"

# Needs a `vllm` executable on PATH, or named by KVFERRY_VLLM.
test-vllm: $(VENV)/.test
	$(BIN)/pytest -m "vllm and not gpu and not sglang"

# Needs a CUDA build of vLLM too. Each of the PAIRS that run side by side takes two cores and 5 GiB of the one GPU.
test-vllm-gpu: $(VENV)/.test
	$(BIN)/pytest --numprocesses $(PAIRS) --dist loadgroup -m "vllm and gpu" tests/engines/vllm

# Needs a `sglang` executable on PATH, or named by KVFERRY_SGLANG. The pairs of two engines need vLLM too.
test-sglang: test-sglang-classes
	$(BIN)/pytest -m "sglang and not gpu" --ignore $(IN_SGLANG)

# No server: these tests import SGLang from its environment, which must have the same version of Python.
test-sglang-classes: $(VENV)/.test
	$(if $(KVFERRY_SGLANG),,$(error put sglang on PATH, or its path in KVFERRY_SGLANG))
	PYTHONPATH=$$($(dir $(KVFERRY_SGLANG))python -c 'import site; print(site.getsitepackages()[0])') \
		$(BIN)/pytest -m sglang $(IN_SGLANG)

# Needs SGLang for CUDA. Its ranks share the one GPU, so the pairs with TP or PP need a build whose collectives allow that.
test-sglang-gpu: test-sglang-classes
	$(BIN)/pytest --numprocesses $(PAIRS) -m "sglang and gpu" --ignore $(IN_SGLANG)

test-gpu: $(VENV)/.fabrics
	$(BIN)/pytest -m "gpu and not vllm and not sglang"

# The core without Python, under the sanitizers. Needs clang and its runtime libraries.
test-core: $(CORE_TESTS)

core-memory: $(NATIVE)/asan/out_of_memory
	$<

core-simulator: $(NATIVE)/asan/simulate
	$< 5000

core-threads: $(NATIVE)/asan/threads $(NATIVE)/tsan/threads
	$(NATIVE)/asan/threads
	$(NATIVE)/tsan/threads

# The fuzzer's hints from comparisons hold heap addresses, so the seeded run goes without them.
core-fuzzer: $(NATIVE)/fuzz-seeds
	rm -rf $(NATIVE)/fuzz-short
	mkdir $(NATIVE)/fuzz-short
	$(FUZZ) -seed=1 -use_cmp=0 -runs=20000 $(NATIVE)/fuzz-short $<

simulate: $(NATIVE)/plain/simulate
	$< $(SCHEDULES) $(SEED)

# Each run goes on from what the last one found.
fuzz: $(NATIVE)/fuzz-seeds
	mkdir -p $(NATIVE)/fuzz-corpus
	$(FUZZ) -max_total_time=$(SECONDS) $(NATIVE)/fuzz-corpus $<

lint: $(VENV)/.fabrics $(NATIVE)/strict.o
	@echo clang-format csrc tests/native
	@$(BIN)/clang-format --dry-run --Werror $(filter %.h %.cpp,$(CORE_FILES)) $(TEST_HEADERS) $(wildcard tests/native/*.cpp)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m kvferry.native.cuda.kernel

# The manual as a site, in build/site. Any warning is an error.
docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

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

# Only the extra's packages: the reference is read from the source, so the core need not be compiled.
$(VENV)/.docs: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) $$($(BIN)/python -c 'import sys, tomllib; \
		print(*tomllib.load(sys.stdin.buffer)["project"]["optional-dependencies"]["docs"])' <pyproject.toml)
	touch $@
