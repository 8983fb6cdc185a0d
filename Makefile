# Every target sets up what it needs. To use another Python: make test PYTHON=python3.13 VENV=.venv313
PYTHON ?= python3
VENV ?= .venv
# Further requirements, such as a version of JAX to test with.
WITH ?=
# The version of JAX whose compilers `make accelerators` uses.
COMPILERS ?= 0.10.2

BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile --max-worker-restart 0
# The doctests, and the tests that start no job and compile little.
EVERYDAY := perturbax $(addprefix tests/,bounds cluster formats layout schedule snapshots) \
	$(patsubst %,tests/manager/test_%.py,any_state capture chains ending metrics) \
	$(patsubst %,tests/catalog/test_%.py,absurd damage folder history keeping power preserving) \
	$(addprefix tests/,checkpoint/test_delta.py checkpointer/test_checkpointer.py \
		codes/test_schemes.py faults/test_fault_values.py health/test_replicas.py \
		recovery/test_plain_orbax.py recovery/test_templates.py \
		cli/test_export.py cli/test_inspect.py schedulers/test_seats.py)

.PHONY: demo test slow check cluster trainers lint bench gpu accelerators api packages install

demo: $(READY)
	$(BIN)/perturbax demo

test: $(READY)
	$(PYTEST) -m "not slow"

slow: $(READY)
	$(PYTEST) -m slow

check: lint
	$(PYTEST) -m "not slow" $(EVERYDAY)

# Real schedulers, in a network that has only loopback. docs/cluster.md says what it needs.
cluster: $(READY) $(addprefix .venv-cluster/,openmpi4 openmpi5 mpich kubernetes)
	$(BIN)/python tests/schedulers/isolated.py $(BIN)/python -m pytest -q -rs tests/schedulers $(ARGS)

.venv-cluster/openmpi4: PACKAGES = openmpi=4.1
.venv-cluster/openmpi5: PACKAGES = openmpi=5.0
.venv-cluster/mpich: PACKAGES = mpich
.venv-cluster/kubernetes: PACKAGES = kubernetes-server=1.34 kubernetes-client=1.34 etcd openssl
.venv-cluster/%:
	-micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --override-channels -c conda-forge $(PACKAGES)

# Other projects' trainers on px.Checkpointer, in the same network. MaxText needs PYTHON=python3.13.
trainers: $(READY) .venv-trainers/keras/.ready .venv-trainers/maxtext/.ready
	rm -rf build/trainers
	$(ISOLATED) $(BIN)/python tests/checkpointer/orbax_suite.py
	$(ISOLATED) .venv-trainers/keras/bin/python examples/keras_fit.py build/trainers/keras
	$(ISOLATED) .venv-trainers/keras/bin/python examples/tunix_peft.py build/trainers/tunix
	$(ISOLATED) .venv-trainers/maxtext/bin/python examples/maxtext_pretrain.py build/trainers/maxtext

ISOLATED = $(BIN)/python tests/schedulers/isolated.py
# MaxText lists its needs only together with an accelerator's. Flax 0.12.12 fails on JAX 0.12.2.
.venv-trainers/maxtext/.ready: PACKAGES = maxtext==0.2.7 jax==0.12.0.1 flax==0.12.12 aqtp chex \
	datasets drjax einshape google-cloud-storage grain jaxtyping jinja2 jsonlines ml-collections \
	omegaconf pathwaysutils pillow pydantic qwix sentencepiece sympy tensorboardx tiktoken tokamax \
	transformers
.venv-trainers/keras/.ready: PACKAGES = keras==3.16.0 google-tunix==0.1.7 jax==0.10.2
.venv-trainers/%/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable . $(PACKAGES)
	touch $@

lint: $(READY)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

# On a GPU: make bench VENV=.venv-gpu WITH="jax[cuda13]" ARGS="--megabytes 2048"
bench: $(READY)
	$(BIN)/python benchmarks/run_all.py $(ARGS)

# On a GPU: make gpu VENV=.venv-gpu WITH="jax[cuda13]"
gpu: $(READY)
	$(BIN)/python benchmarks/speed.py --rounds 2 --patches 6 $(ARGS)
	$(BIN)/python benchmarks/speed.py --rounds 2 --patches 3 --megabytes 256 --replicated
	$(BIN)/perturbax demo --hosts 1 --steps 60 --out build/demo

# The compilers are large, so they have an environment of their own. It needs Linux, and no GPU or TPU.
accelerators: .venv-accelerators/.ready
	.venv-accelerators/bin/python benchmarks/accelerators.py $(ARGS)

.venv-accelerators/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable . nvidia-cuda-nvcc \
		jax==$(COMPILERS) jax-cuda13-plugin==$(COMPILERS) jax-cuda13-pjrt==$(COMPILERS)
	$(@D)/bin/python -m pip install --quiet "jax[tpu]==$(COMPILERS)" \
		|| echo "libtpu could not be installed, so there will be no table for TPU."
	touch $@

api: $(READY)
	$(BIN)/python docs/make_api.py

packages:
	.ci/packages $(PYTHON)

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[test,lint]" $(WITH)
	touch $@
