# Every target does its own set-up. ARGS goes to `remask serve`, pytest or Locust.
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: run test test-slow lint check-wheel install load image check-images deploy-tools peers pin accept-gpu

run: .venv/.serving
	@exec $(BIN)/remask serve --sample $(ARGS)

# One worker more than two cores, since tests often wait for a server.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile
test: .venv/.everything
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/.everything
	$(PYTEST) -m slow $(ARGS)

lint: .venv/.everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy remask export/remask_export build/remask_build client/remask_client \
		benchmarks load_tests scripts
	$(BIN)/mypy model_repository/generator/1/model.py
	$(BIN)/mypy model_repository/generator_unary/1/model.py
	$(BIN)/lint-imports

install: .venv/.everything

# As a user installs it: from the wheel, outside the clone, with the newest versions that it allows.
check-wheel: | $(BIN)/python
	@folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && cd "$$folder" && \
		"$(CURDIR)/$(BIN)/python" -m venv venv && \
		pip="venv/bin/python -m pip --quiet --disable-pip-version-check" && \
		$$pip wheel --no-deps "$(CURDIR)" && $$pip install --no-compile ./remask-*.whl && \
		venv/bin/remask --version && \
		REMASK_HOME="$$folder/home" venv/bin/python -I "$(CURDIR)/scripts/check_install.py"

# Against a server that is running.
load: .venv/.load
	$(BIN)/locust -f load_tests/locustfile.py --headless --only-summary \
		$(if $(findstring --ramp,$(ARGS)),,-u 6 -r 6 -t 60s) $(ARGS)

TAG ?= $(shell sed -n 's/^appVersion: //p' deploy/remask/Chart.yaml)
PLATFORM ?= linux/amd64
TARGETS ?= cpu gpu
image:
	$(if $(REGISTRY),,$(error Name a registry: make image REGISTRY=HOST/TEAM))
	$(foreach target,$(TARGETS),docker build --file build/Dockerfile --target $(target) --push \
		--platform $(PLATFORM) --tag $(REGISTRY)/remask:$(TAG)$(if $(filter-out cpu,$(target)),-$(target)) . &&) true

# Builds the CPU and load images, and runs Compose's and the chart's commands and probes in them.
BUILDER ?= $(shell docker info >/dev/null 2>&1 && echo docker || echo buildah)
check-images: .venv/.everything deploy-tools
	sh scripts/build-images.sh $(BUILDER)
	REMASK_TEST_BUILDER=$(BUILDER) $(BIN)/pytest tests/deploy/test_images.py $(ARGS)

# The programs that tests/deploy runs, from conda-forge. Without them those tests are skipped.
deploy-tools: .tools/deploy/bin/helm
.tools/deploy/bin/helm:
	micromamba create -q -y -p $(CURDIR)/.tools/deploy --override-channels -c conda-forge \
		kubernetes-helm kubernetes-client kubernetes-server etcd docker-compose prometheus openssl

# OpenVINO GenAI and llama.cpp, for benchmarks/peers. llama.cpp's converter needs sentencepiece.
peers: .venv/.everything
	$(PIP) sentencepiece
	sh scripts/build-llama-cpp.sh $(BIN)/python .tools/llama.cpp
	sh scripts/install-openvino.sh $(BIN)/python .tools/openvino

# For the owner of a GPU. It installs nothing, and runs in any Python that has what docs/gpu.md lists.
PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)
accept-gpu:
	$(PYTHON) -m benchmarks.accept $(if $(MODEL),--model $(MODEL)) $(ARGS)

# Records the versions that are installed now.
pin:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(BIN)/python:
	@python=$$(sh scripts/find-python.sh) && echo "Making .venv with $$python" && \
		"$$python" -m venv --clear .venv

.venv/.serving: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Remask and Triton"
	@$(PIP) --editable '.[triton]'
	@touch $@

.venv/.load: pyproject.toml constraints.txt | $(BIN)/python
	@$(PIP) --editable '.[load]'
	@touch $@

.venv/.everything: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Remask, Triton, PyTorch and the test tools"
	@$(PIP) --editable '.[triton,test]'
	@touch $@ .venv/.serving .venv/.load
