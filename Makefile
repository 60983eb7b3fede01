# The first Python on the PATH that is new enough; override with `make PYTHON=...`.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
PROTOC = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) \
	proto/autoscaler/v1/*.proto

.PHONY: demo test lint proto bench

demo: .venv/.runtime
	$(BIN)/python examples/ngram_count.py

test: .venv/.dev
	$(BIN)/python -m pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call PROTOC,"$$fresh") && \
	diff -r -x __init__.py -x __pycache__ "$$fresh/autoscaler/v1" autoscaler/v1 || \
	{ echo "The generated code is stale: run 'make proto'."; exit 1; }

proto: .venv/.dev
	$(call PROTOC,.)

bench: .venv/.runtime
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed."; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.runtime
