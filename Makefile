# `make help` lists the targets. Each one sets up what it needs, inside this folder.

PYTHON   ?= python3
SAM_VENV ?= .venv-sam
IMAGE    ?= solace-agent-mesh-langgraph:latest
# Tests mostly wait for sockets and processes, so more workers than cores pay off.
WORKERS  ?= 4
TESTS    ?= tests/e2e tests/runtime tests/support
# The docker client can be installed with no engine behind it.
ENGINE   ?= $(shell docker info >/dev/null 2>&1 && echo docker || echo podman)
# For test-cluster: the command that copies a local image to the nodes, such as
# `kind load docker-image`, and any command that the test must run under to reach them.
CLUSTER_LOAD ?=
CLUSTER_EXEC ?=

BIN      := .venv/bin
UV       := .cache/uv/bin/uv
TOOLS    := .cache/tools
PYTEST   := $(BIN)/pytest $(PYTEST_FLAGS)
EXAMPLES := $(patsubst examples/%/Dockerfile,%,$(wildcard examples/*/Dockerfile))
LOCK     := $(UV) pip compile pyproject.toml --quiet --universal --python-version 3.11 \
            --generate-hashes --no-annotate --custom-compile-command 'make lock' $(LOCK_FLAGS)
CLUSTER_IMAGE := localhost/sam-langgraph-cluster-test
LAST_RELEASE  := c687e74
# The files left out test nothing that depends on LangGraph's release, and take long.
OLDEST_TESTS ?= tests/runtime/graph tests/runtime/engine tests/runtime/storage tests/faults/random_graphs \
                $(addprefix --ignore tests/runtime/,graph/models engine/test_answers.py \
                  storage/test_replicas.py storage/test_startup.py)

# Tests start hundreds of processes, each of which would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.PHONY: help demo setup test left-out test-manual test-faults coverage test-oldest test-image test-sam test-deploy lint image examples lock \
        bench chaos graphs soak test-tools test-cluster cluster-images

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-12s %s\n", $$1, $$2 }' Makefile

demo: .venv/.runtime ## Chat with the calculator agent over the development broker
	@$(BIN)/sam-langgraph dev examples/calculator

setup: .venv/.dev ## Install the package and the development tools in .venv

test: $(if $(CI),test-tools,left-out) .venv/.dev ## Run the tests that need no container engine, SAM or browser
	$(PYTEST) -n $(WORKERS) --dist loadfile $(if $(CI),,-m 'not tools') $(TESTS)

test-manual: .venv/.dev ## Run the examples of the manual, and check its links
	$(PYTEST) -n $(WORKERS) tests/manual

left-out:
	@$(PYTHON) tests/support/installed.py

test-faults: $(if $(CI),test-tools,left-out) .venv/.dev ## Kill, freeze and flood agents, and cut them off from their servers
	$(PYTEST) -n $(WORKERS) -m 'not alone $(if $(CI),,and not tools)' tests/faults
	$(PYTEST) -m alone tests/faults

coverage: ## Run those tests, and report branch coverage, that of the agents which they start too
	$(MAKE) test PYTEST_FLAGS='$(PYTEST_FLAGS) --cov'

test-oldest: .cache/oldest/.ready ## Test graphs and storage on the oldest supported LangGraph
	.cache/oldest/bin/pytest $(PYTEST_FLAGS) -n $(WORKERS) $(OLDEST_TESTS) \
	  -m 'not newer_langgraph and not tools'

test-image: .venv/.dev image ## Test the image and build every example on it
	ENGINE=$(ENGINE) IMAGE=$(IMAGE) $(PYTEST) -n $(WORKERS) tests/release/image

test-sam: .venv/.dev $(SAM_VENV)/bin/sam image ## Test against a real Solace Agent Mesh
	ENGINE=$(ENGINE) IMAGE=$(IMAGE) SAM_VENV=$(abspath $(SAM_VENV)) $(PYTEST) tests/release/sam

test-deploy: .venv/.dev $(TOOLS)/.ready ## Check the chart, manifests, workflows and installs (needs micromamba)
	PATH="$(abspath $(TOOLS))/bin:$(abspath $(dir $(UV))):$$PATH" $(PYTEST) -n $(WORKERS) tests/release/deploy

test-cluster: .venv/.dev cluster-images ## Put the chart through faults on kubectl's cluster (needs CLUSTER_LOAD)
	$(if $(CLUSTER_LOAD),,$(error Say how an image gets to the cluster: CLUSTER_LOAD='kind load docker-image'))
	$(CLUSTER_LOAD) $(CLUSTER_IMAGE):last-release
	$(CLUSTER_LOAD) $(CLUSTER_IMAGE):current
	$(CLUSTER_EXEC) env CLUSTER_IMAGE=$(CLUSTER_IMAGE) $(PYTEST) tests/release/cluster

lint: .venv/.dev ## Check style, types and the dependencies between folders
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Podman's own format has no place for a HEALTHCHECK.
image examples cluster-images: export BUILDAH_FORMAT := docker

image: ## Build the base image with docker or podman (VARIANT=-full adds the extras)
	$(ENGINE) build $(BUILD_FLAGS) $(if $(BASE_IMAGE),--build-arg BASE_IMAGE=$(BASE_IMAGE)) \
	  --build-arg VARIANT=$(VARIANT) --tag $(IMAGE) .

examples: image ## Build every example on the base image
	for name in $(EXAMPLES); do \
	  $(ENGINE) build $(BUILD_FLAGS) --build-arg BASE_IMAGE=$(IMAGE) --tag $$name examples/$$name \
	  || exit; \
	done

# The test's agent, on the last release and on this one.
cluster-images: image
	rm -rf .cache/last-release && mkdir -p .cache/last-release
	git archive $(LAST_RELEASE) | tar -x -C .cache/last-release
	$(MAKE) -C .cache/last-release image IMAGE=$(CLUSTER_IMAGE):last-base
	$(ENGINE) build $(BUILD_FLAGS) --build-arg BASE_IMAGE=$(CLUSTER_IMAGE):last-base \
	  --tag $(CLUSTER_IMAGE):last-release tests/release/cluster/agent
	$(ENGINE) build $(BUILD_FLAGS) --build-arg BASE_IMAGE=$(IMAGE) \
	  --tag $(CLUSTER_IMAGE):current tests/release/cluster/agent

lock: | $(UV) ## Pin the dependencies in pyproject.toml (LOCK_FLAGS=--upgrade moves them)
	$(LOCK) --output-file image/requirements.txt
	$(LOCK) --output-file image/requirements-full.txt --all-extras \
	  --constraints image/requirements.txt
	$(LOCK) --output-file requirements-dev.txt --all-extras --group dev \
	  --constraints image/requirements-full.txt
	$(LOCK) --output-file tests/requirements-oldest.txt --group oldest

bench: .venv/.dev ## Measure the runtime beside the bare graph (ONLY="default uploads" picks measures)
	$(BIN)/python -m tests.bench $(if $(ONLY),--only $(ONLY)) $(ARGS)

chaos: .venv/.dev ## Run the long fault test
	$(BIN)/python -m tests.faults.chaos $(ARGS)

graphs: .venv/.dev ## Compare random graphs, served and killed, with bare LangGraph
	$(BIN)/python -m tests.faults.random_graphs $(ARGS)

soak: .venv/.dev ## Watch memory, threads and descriptors under steady load
	$(BIN)/python -m tests.faults.soak $(ARGS)

$(UV):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
	  sys.exit("Python 3.11 or later is needed. Name one: make PYTHON=python3.13")'
	@$(PYTHON) -m venv .cache/uv
	@.cache/uv/bin/pip install --quiet --disable-pip-version-check 'uv>=0.8'

$(BIN)/python: | $(UV)
	@$(UV) venv --quiet --seed --python .cache/uv/bin/python .venv

# Compiled now, because Python 3.12 and later print warnings when they compile Solace's client.
.venv/.runtime: image/requirements.txt pyproject.toml | $(BIN)/python $(UV)
	@echo 'Installing the runtime in .venv' >&2
	@$(UV) pip install --quiet --python .venv --compile-bytecode --require-hashes -r $<
	@$(UV) pip install --quiet --python .venv --no-deps --editable .
	@touch $@

.venv/.dev: requirements-dev.txt .venv/.runtime | $(UV)
	@echo 'Installing the development tools in .venv' >&2
	@$(UV) pip install --quiet --python .venv --require-hashes -r $<
	@touch $@

.cache/oldest/.ready: tests/requirements-oldest.txt | $(UV)
	@$(UV) venv --quiet --clear --python .cache/uv/bin/python $(@D)
	@$(UV) pip install --quiet --python $(@D) --require-hashes -r $<
	@$(UV) pip install --quiet --python $(@D) --no-deps --editable .
	@touch $@

# SAM pins versions that conflict with ours. An existing SAM_VENV is used as it is.
$(SAM_VENV)/bin/sam: | $(UV)
	$(UV) venv --quiet --allow-existing --python .cache/uv/bin/python $(SAM_VENV)
	$(UV) pip install --quiet --python $(SAM_VENV) -r tests/release/sam/requirements.txt

# What the tests marked "tools" run against.
test-tools: .cache/adk/.ready .cache/node/.ready .cache/pgvector/.ready

.cache/adk/.ready: | $(UV)
	$(UV) venv --quiet --clear --python .cache/uv/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D) 'google-adk[a2a]==2.17.*' 'a2a-sdk[http-server]==1.4.*' uvicorn
	@touch $@

.cache/node/.ready:
	npm install --prefix $(@D) --no-package-lock --no-audit --no-fund --ignore-scripts --loglevel=error \
	  azurite@3.35.0 sdk1@npm:@a2a-js/sdk@1.3.0 sdk03@npm:@a2a-js/sdk@0.3.14
	@touch $@

# A Postgres with pgvector, which Debian 12 does not package.
.cache/pgvector/.ready:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels \
	  --channel conda-forge pgvector postgresql
	@touch $@

$(TOOLS)/.ready: tests/release/deploy/tools.txt | $(UV)
	rm -rf $(TOOLS)
	micromamba create --quiet --yes --prefix $(abspath $(TOOLS)) --override-channels \
	  --channel conda-forge --file $<
	UV_TOOL_DIR=$(TOOLS)/python UV_TOOL_BIN_DIR=$(TOOLS)/bin \
	  $(UV) tool install --quiet --python .cache/uv/bin/python 'kubernetes-validate==1.37.*'
	@touch $@
