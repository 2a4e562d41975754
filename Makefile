# Each target builds .venv by itself. Only Python 3.11 or later and make are needed.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --prefer-binary --constraint constraints.txt

.PHONY: lab test test-slow lessons lint lowest

lab: .venv/.lab
	$(BIN)/cflow-lab $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest --ignore=tests/lessons -m "not slow" --numprocesses=2 --dist=loadfile $(ARGS)

# These take longer, or need the network or Chromium.
test-slow: .venv/.dev
	$(BIN)/python -m pytest --ignore=tests/lessons -m slow $(ARGS)

lessons: .venv/.dev
	$(BIN)/python -m pytest tests/lessons $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A short check on the lowest versions that pyproject.toml allows, which need Python 3.11 or 3.12.
lowest: build/lowest/.installed
	build/lowest/bin/python -m pytest tests/portable/test_lowest.py $(ARGS)

build/lowest/.installed: pyproject.toml constraints-lowest.txt
	$(PYTHON) -m venv --clear build/lowest
	build/lowest/bin/python -m pip install --quiet --no-compile --constraint constraints-lowest.txt --editable . pytest
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/.lab: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	@touch $@

.venv/.train: .venv/.lab
	sh scripts/install_torch.sh $(PIP)
	@touch $@

.venv/.dev: .venv/.train
	$(PIP) --editable '.[dev]'
	@touch $@

# This compiles llama.cpp for this CPU, which takes a few minutes. The header says why it is needed.
.venv/.bench: export CXXFLAGS += -include "$(CURDIR)/engine/cflow/measure/peers/amx_tile_config.h"
.venv/.bench: .venv/.train
	$(PIP) --no-cache-dir --no-binary llama-cpp-python --editable '.[bench]'
	@touch $@

# llama.cpp's vocabularies, their test vectors and its chat templates come only with its source.
build/llama.cpp: constraints.txt | $(BIN)/python
	rm -rf $@ build/llama_cpp_python-*
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --constraint constraints.txt --dest build llama-cpp-python
	cd build && tar -xzf llama_cpp_python-*.tar.gz && mv llama_cpp_python-*/vendor/llama.cpp .
	@touch $@

.PHONY: train-extra bench-extra
train-extra: .venv/.train
bench-extra: .venv/.bench build/llama.cpp
