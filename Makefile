PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint requirements/pinned.txt
export PATH := $(BIN):$(PATH)
export RLHF_VLLM ?= $(CURDIR)/.venv-vllm/bin/vllm

.PHONY: install quickstart comparison test test-vllm test-slow lint docs

install: .venv/.installed

quickstart: .venv/.installed
	$(BIN)/rlhf train quickstart

comparison: .venv/.installed
	$(BIN)/python benchmarks/grpo_vs_dr_grpo.py

test: .venv/.dev-installed
	$(BIN)/pytest $(PYTEST_ARGS)

test-vllm: .venv/.dev-installed $(RLHF_VLLM)
	$(BIN)/pytest -m "vllm and not slow" $(PYTEST_ARGS)

test-slow: .venv/.dev-installed $(RLHF_VLLM)
	$(BIN)/pytest -m slow $(PYTEST_ARGS)

lint: .venv/.dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: .venv/.installed
	$(BIN)/python scripts/recipe_keys.py

.venv/.installed: setup.py $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/.dev-installed: .venv/.installed
	$(INSTALL) --requirement requirements/dev.txt
	touch $@

# A failed build must not pass for a finished one.
$(CURDIR)/.venv-vllm/bin/vllm: scripts/build-cpu-vllm.sh
	PYTHON=$(PYTHON) $< .venv-vllm || { rm -f $@; exit 1; }
