# Every target first builds .venv if it is missing. TORCH picks the torch to install.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint kernels

demo: .venv/installed
	$(BIN)/torchrun --standalone --nproc-per-node 2 -m megak3 train k3-tiny --out runs/demo --device cpu
	rm -rf runs/demo-hf
	$(BIN)/megak3 export runs/demo runs/demo-hf

test: .venv/dev-installed
	$(BIN)/pytest -n 2

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

kernels: .venv/dev-installed
	$(BIN)/python tools/compile_kernels.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" -e .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@
