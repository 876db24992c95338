PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROTOS := $(wildcard proto/hpcpower_proto/v1/*.proto)
STUBS_OUT ?= proto
EXTRAS ?= dev,neural,postgres,cluster,sbert

.PHONY: demo test lint check-stubs stubs format

# HISTORY=FILE trains on your own job log.
demo: $(VENV)/installed
	$(BIN)/hpcpowerctl demo $(if $(HISTORY),--history "$(HISTORY)")

# Tests of a real service that is not installed are skipped; .ci/run installs them all.
test: lint
	$(BIN)/pytest --numprocesses=3 --dist=loadgroup $(PYTEST_ARGS)

lint: $(VENV)/installed-dev check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(call if-installed,luacheck,luacheck --quiet lua tests/plugin)
	$(call if-installed,cppcheck,$(MAKE) -C plugin/slurm lint)

check-stubs: $(VENV)/installed-dev
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) --silent stubs STUBS_OUT=build/stubs
	diff -r -x __pycache__ -x __init__.py -x '*.proto' build/stubs/hpcpower_proto/v1 proto/hpcpower_proto/v1 \
		|| { echo 'The stubs are stale: run `make stubs`.'; exit 1; }

stubs:
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto --python_out=$(STUBS_OUT) \
		--grpc_python_out=$(STUBS_OUT) --mypy_out=quiet:$(STUBS_OUT) --mypy_grpc_out=quiet:$(STUBS_OUT) $(PROTOS)

format: $(VENV)/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@ $(VENV)/installed

if-installed = $(if $(or $(HPCPOWER_REQUIRE_SERVICES),$(shell command -v $(1))),$(2),@echo "$(1) is not installed: skipped")
