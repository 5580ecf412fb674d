# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest
# The pair that the tests run on. To take the newest: make test TORCH=
TORCH ?= torch==2.14.1 torchvision==0.29.1

.PHONY: demo test test-all test-oldest lint bench kpis

demo: .venv/.demo
	$(BIN)/python integrations/torchvision/demo.py

test: .venv/.dev
	$(BIN)/pytest -n auto --dist worksteal -m "not slow" $(ARGS)

# The slow tier too: notebooks, installs, several ranks and downloads.
test-all: .venv/.dev
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

# Each declared dependency at its floor, in a venv of its own.
test-oldest: $(OLDEST)/.dev
	$(OLDEST)/bin/pytest -n auto --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

kpis: .venv/.dev
	$(BIN)/python -m benchmarks.kpis $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH) --editable ".[vision,onnx,engine,plot]"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@ .venv/.demo

# --upgrade resolves afresh, where uv would keep any installed version that still fits.
$(OLDEST)/.dev: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet uv
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct --upgrade \
		--editable ".[test]"
	touch $@
