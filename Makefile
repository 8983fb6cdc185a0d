# Every target sets up what it needs. To use another Python: make test PYTHON=python3.13 VENV=.venv313
PYTHON ?= python3
VENV ?= .venv
# Further requirements, such as a version of JAX to test with.
WITH ?=

BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lint bench api packages install

demo: $(READY)
	$(BIN)/perturbax demo

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

# On a GPU: make bench VENV=.venv-gpu WITH="jax[cuda13]" ARGS="--megabytes 2048"
bench: $(READY)
	$(BIN)/python benchmarks/run_all.py $(ARGS)

api: $(READY)
	$(BIN)/python docs/make_api.py

packages:
	.ci/packages $(PYTHON)

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[test,lint]" $(WITH)
	touch $@
