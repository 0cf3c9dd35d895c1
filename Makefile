# Every target does its own set-up. ARGS goes to `remask serve` or to pytest.
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: run test lint install pin accept-gpu

run: .venv/.serving
	@exec $(BIN)/remask serve --sample $(ARGS)

test: .venv/.everything
	$(BIN)/pytest $(ARGS)

lint: .venv/.everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy remask export/remask_export build/remask_build client/remask_client benchmarks
	$(BIN)/mypy model_repository/generator/1/model.py
	$(BIN)/mypy model_repository/generator_unary/1/model.py
	$(BIN)/lint-imports

install: .venv/.everything

# For the owner of a GPU: parity, FP8's quality and speed, on a real checkpoint.
MODEL ?= nvidia/Nemotron-Labs-Diffusion-8B
accept-gpu: .venv/.everything
	$(BIN)/remask doctor
	@$(BIN)/python -c 'from remask.engine.setup.devices import gpus_for as g; g("cuda")' 2>/dev/null \
		|| { echo "accept-gpu needs an NVIDIA GPU" >&2; exit 1; }
	$(PIP) --editable '.[gpu]'
	$(BIN)/pytest -m gpu
	$(BIN)/remask build $(MODEL) --precision fp8 --rebuild
	$(BIN)/python benchmarks/precision.py --model $(MODEL) --reference bf16
	$(BIN)/python benchmarks/gpu.py --model $(MODEL) --runtime tensorrt
	REMASK_TEST_MODEL=$(MODEL) $(BIN)/pytest -k published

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

.venv/.everything: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Remask, Triton, PyTorch and the test tools"
	@$(PIP) --editable '.[triton,test]'
	@touch $@ .venv/.serving
