PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: demo test lint generate bench bench-adapters bench-rollouts bench-router bench-decisions bench-flood bench-kv bench-trace bench-cuda bench-operator

demo: .venv/.engine
	exec $(BIN)/lorakeet up $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: .venv/.dev
	PYTHONPATH=tools $(BIN)/python -m lorakeet_tools

bench: .venv/.dev
	PYTHONPATH=tests $(BIN)/python benchmarks/serving.py

bench-adapters: .venv/.dev
	PYTHONPATH=tests $(BIN)/python benchmarks/adapters.py $(ARGS)

bench-rollouts: .venv/.dev
	PYTHONPATH=tests $(BIN)/python benchmarks/rollouts.py $(ARGS)

bench-router: .venv/.dev .venv/peer/bin/vllm-router
	PYTHONPATH=tests $(BIN)/python benchmarks/proxying.py .venv/peer/bin/vllm-router $(ARGS)

bench-decisions: .venv/.dev
	PYTHONPATH=tests $(BIN)/python benchmarks/decisions.py

bench-flood: .venv/.dev
	PYTHONPATH=tests $(BIN)/python benchmarks/flood.py $(ARGS)

bench-kv: .venv/.dev
	PYTHONPATH=tests $(BIN)/python benchmarks/kv_tiers.py $(ARGS)

bench-trace: .venv/.dev
	PYTHONPATH=tests $(BIN)/python benchmarks/trace_replay.py $(TRACE)

bench-cuda: .venv/.dev
	PYTHONPATH=tests $(BIN)/python benchmarks/cuda.py

bench-operator: .venv/.dev
	PYTHONPATH=tests $(BIN)/python benchmarks/control_plane.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Lorakeet needs Python 3.11 or newer: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/peer/bin/vllm-router: | $(BIN)/pip
	$(PYTHON) -m venv .venv/peer
	.venv/peer/bin/pip install vllm-router

.venv/.engine: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[engine]' openai
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[engine,dev]'
	@touch $@ .venv/.engine
