VENV ?= .venv
BIN := $(VENV)/bin
PROTOS := $(wildcard proto/hpcpower_proto/v1/*.proto)
STUBS_OUT ?= proto

.PHONY: stubs
stubs:
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto --python_out=$(STUBS_OUT) \
		--grpc_python_out=$(STUBS_OUT) --mypy_out=quiet:$(STUBS_OUT) --mypy_grpc_out=quiet:$(STUBS_OUT) $(PROTOS)
