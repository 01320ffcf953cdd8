PYTHON ?= python3
CONDA ?= micromamba
BIN := $(CURDIR)/.venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint requirements/pinned.txt
export PATH := $(BIN):$(PATH)
export RLHF_VLLM ?= $(CURDIR)/.venv-vllm/bin/vllm
# Tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# One pytest worker for each core, up to four, since each starts ranks and servers. WORKERS=0 runs in one process.
WORKERS ?= logical
PARALLEL = --numprocesses $(WORKERS) $(if $(filter logical,$(WORKERS)),--maxprocesses 4) --dist loadgroup
EXACT := tests/end_to_end/test_exact_updates.py
GPU_TESTS := tests/models tests/trainer tests/samplers/local tests/samplers/vllm/test_ipc.py tests/runs/test_resume.py \
	tests/runs/test_background_checkpoints.py tests/policy/test_calls.py tests/api/test_freeing_memory.py $(EXACT) \
	tests/end_to_end/test_methods.py
VERSION_TESTS := $(EXACT) tests/models tests/trainer tests/samplers/local tests/api/test_freeing_memory.py \
	$(addprefix tests/reward_server/,sandbox/test_confine.py sandbox/test_shortage.py verifiers/code/test_verifier.py test_workers.py)

.PHONY: install quickstart pipeline comparison benchmark test test-integration test-vllm test-docker test-gpu test-slow test-versions lint docs

install: .venv/.installed

quickstart: .venv/.installed
	$(BIN)/rlhf train quickstart

pipeline: .venv/.installed
	$(BIN)/python examples/pipeline/run.py

comparison: .venv/.installed
	$(BIN)/python benchmarks/grpo_vs_dr_grpo.py

# It starts afresh, so that every figure is of this code and this run. The script alone resumes.
benchmark: .venv/.dev-installed $(RLHF_VLLM)
	rm -f runs/benchmark.jsonl
	$(BIN)/python benchmarks/table.py $(BENCHMARK_ARGS)

test: .venv/.dev-installed
	$(BIN)/pytest $(PARALLEL) -m "not integration and not vllm and not docker and not slow" $(PYTEST_ARGS)

test-integration: .venv/.dev-installed
	$(BIN)/pytest $(PARALLEL) -m "integration and not vllm and not docker and not slow" $(PYTEST_ARGS)

test-vllm: .venv/.dev-installed $(RLHF_VLLM)
	$(BIN)/pytest -m "vllm and not slow" $(PYTEST_ARGS)

test-docker: .venv/.dev-installed
	$(BIN)/pytest -m "docker and not slow" $(PYTEST_ARGS)

# In .venv if there is one, and otherwise in the environment at hand, such as a GPU image's. It downloads nothing.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'make test-gpu needs a CUDA device'"
	$(PYTHON) -m pytest --numprocesses 6 --dist loadgroup $(PYTEST_ARGS) $(GPU_TESTS)

test-slow: .venv/.dev-installed $(RLHF_VLLM) test-versions
	$(BIN)/pytest $(PARALLEL) -m slow $(PYTEST_ARGS)

# The exactness and sandbox tests at both ends of the supported ranges.
test-versions: .venv-oldest/.installed .venv-newest/.installed
	for end in $(^D); do PATH=$(CURDIR)/$$end/bin:$$PATH $$end/bin/pytest $(PARALLEL) $(VERSION_TESTS) || exit; done

lint: .venv/.dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: .venv/.installed
	$(BIN)/python scripts/recipe_keys.py

.venv/.installed: setup.py $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/.dev-installed: .venv/.installed
	$(INSTALL) --requirement requirements/dev.txt
	$(INSTALL) --no-deps openenv
	touch $@

.venv-oldest/bin/pip:
	$(PYTHON) -m venv .venv-oldest

# conda's builds lack calls that others have, and 3.14 is the Python of vLLM's image.
.venv-newest/bin/pip:
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/.venv-newest --channel conda-forge python=3.14 pip

.venv-%/.installed: requirements/%.txt requirements/trainer.txt requirements/reward-server.txt | .venv-%/bin/pip
	$(@D)/bin/pip install --quiet --constraint $< torch
	$(@D)/bin/pip install --quiet --constraint $< --editable . pytest pytest-xdist hypothesis
	touch $@

# A failed build must not pass for a finished one.
$(CURDIR)/.venv-vllm/bin/vllm: scripts/build-cpu-vllm.sh
	PYTHON=$(PYTHON) $< .venv-vllm || { rm -f $@; exit 1; }
