# Every target sets up what it needs in .venv. Nothing else has to be installed first.

PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null \
	&& echo $$p && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
ARGS ?= env=gymnax/cartpole

.PHONY: run test test-slow test-gpu lint benchmark install reference pins

run: $(VENV)/.run  ## Train MPO: make run ARGS="env=brax/hopper seed=3"
	@$(BIN)/python -m systems.mpo $(ARGS)

install: $(VENV)/.run

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 -m slow

ON_GPU := contract continuous_preset critics duals frames memory mpo_loss on_policy q_critic returns \
	runtime search soap value_searches formats
CUDA ?= cuda12

test-gpu: $(VENV)/.dev  ## The tests of the algorithms, on a GPU: make test-gpu CUDA=cuda13
	$(PIP) -c requirements/dev.txt "jax[$(CUDA)]"
	TEST_ON_GPU=1 $(BIN)/python -m pytest -n 8 $(ON_GPU:%=tests/test_%.py)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.run
	$(BIN)/python -m benchmarks.versus_rejax --seldom

reference: $(VENV)/.run  ## Rewrite docs/reference.md and docs/api.md from the code.
	$(BIN)/python -m docs.make_reference
	$(BIN)/python -m docs.make_api

pins:  ## Rewrite requirements/ from pyproject.toml. Needs uv.
	$(COMPILE) --extra dev -o requirements/dev.txt
	$(COMPILE) -c requirements/dev.txt -o requirements/run.txt

# dm-control needs labmaze only for mazes, which are not in its suite. It has no wheel for 3.13.
# Craftax needs pygame only to be played by hand, and it would overwrite Gymnasium's pygame-ce.
COMPILE := uv pip compile --quiet pyproject.toml --universal --python-version 3.11 \
	--fork-strategy fewest --no-header --no-annotate --no-emit-package labmaze \
	--no-emit-package pygame

$(BIN)/pip:
	$(if $(PYTHON),,$(error Python 3.11, 3.12 or 3.13 is needed. Name one with PYTHON=...))
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: requirements/%.txt pyproject.toml | $(BIN)/pip
	@echo "Installing $< into $(VENV). This takes a few minutes, once."
	@$(PIP) --no-deps -r $<
	@$(PIP) --no-deps --editable .
	@touch $@
