PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
LAUNCH := OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node

.PHONY: demo test lint bench

demo: .venv/demo.installed
	$(LAUNCH) 2 examples/tensor_parallel.py --logdir runs/demo
	@echo
	@echo "Now run:    $(BIN)/tensorboard --logdir runs"
	@echo "and open:   http://localhost:6006/#shardscope"

test: .venv/dev.installed
	$(BIN)/pytest -q

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev.installed
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/kernels.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/stored.py

.venv/demo.installed: setup.cfg requirements-dev.txt
	@echo "Setting up .venv, which takes a few minutes the first time"
	$(PYTHON) -m venv .venv
	$(INSTALL) --constraint requirements-dev.txt torch
	$(INSTALL) --constraint requirements-dev.txt --editable ".[cpu]"
	@touch $@

.venv/dev.installed: .venv/demo.installed
	$(INSTALL) --requirement requirements-dev.txt
	@touch $@
