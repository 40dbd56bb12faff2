PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
LOCK := uv pip compile --quiet --universal --generate-hashes --python-version 3.11 --no-header --no-annotate pyproject.toml

.PHONY: demo test lint format e2e-vllm e2e-sglang e2e-gateway e2e-kind e2e-node docs protos lock

demo: .venv/.envoy
	$(BIN)/picker-loadgen demo

test: lint
	tests/support/install-tools.sh
	$(BIN)/pytest -n 3 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases deploy/grafana
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

e2e-vllm: .venv/.dev
	tests/vllm/install.sh
	$(BIN)/pytest -m vllm -s tests/vllm

e2e-sglang: .venv/.dev
	tests/sglang/install.sh
	$(BIN)/pytest -m sglang -s tests/sglang

e2e-gateway: .venv/.dev
	CI=true tests/support/install-tools.sh
	unshare --map-root-user --net --pid --fork --mount-proc --kill-child \
		$(BIN)/pytest -m istio -s tests/gateway

e2e-kind: .venv/.dev
	CI=true tests/support/install-tools.sh
	tests/cluster/kind.sh

e2e-node: .venv/.dev
	CI=true tests/support/install-tools.sh
	tests/vllm/install.sh
	tests/cluster/build-images.sh
	$(BIN)/python -m tests.cluster.node

docs: .venv/.dev
	$(BIN)/python -m tests.docs.settings_page

protos: .venv/.dev
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=. --pyi_out=. proto/picker/extproc/messages.proto

# Needs uv. The smaller sets take their versions from the largest.
lock:
	$(LOCK) --extra all --group dev -o requirements/dev.txt
	$(LOCK) -c requirements/dev.txt --extra all -o requirements/envoy.txt
	$(LOCK) -c requirements/dev.txt --extra otel -o requirements/runtime.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "picker needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv

.venv/.%: requirements/%.txt pyproject.toml | $(BIN)/python
	@echo "Installing into .venv"
	@$(PIP) --require-hashes -r $<
	@$(PIP) --no-deps --editable .
	@touch $@
