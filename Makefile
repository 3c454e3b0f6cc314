PYTHON ?= python3
VENV ?= .venv
PCLA ?= pcla
PCLA_PYTHON ?= python3.10
STUDIES ?= mountain-car bipedal-walker
TIME ?= 30s
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Generated code needs a runtime at least as new as its generator, so the generator is the oldest
# that pyproject.toml allows, in an environment of its own.
GENERATOR := .venv-protos
DEMO := .venv-demo
PROTOC := $(GENERATOR)/bin/python -m grpc_tools.protoc -Iprotos protos/policyfuzz_protos/v1/*.proto

.PHONY: demo test test-fast test-compose install lint platforms reference protos bench reproduce constraints pcla

demo: $(DEMO)/.installed
	$(DEMO)/bin/policyfuzz run --env mountain-car --tests 50000
	@echo "To go on from here: source $(DEMO)/bin/activate. Your own agents need the install in README.md."

# Tests start hundreds of processes, which would each compile the source where Python writes no
# bytecode. There are more workers than cores, since many tests wait for processes.
PYTEST := $(BIN)/python -m compileall -q clients protos services && \
	$(BIN)/pytest -q --dist loadfile --no-loadscope-reorder

test: install
	$(PYTEST) -n 3

test-fast: install
	$(PYTEST) -n 2 -m 'not slow'

# The file's name keeps it out of `make test`, since it needs a Docker engine.
test-compose: install
	$(BIN)/pytest -v --durations=0 tests/deployment/in_containers.py

install: $(VENV)/.installed

lint: install $(GENERATOR)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf breaking --against tests/released/v1.binpb
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && \
	$(PROTOC) --python_out="$$fresh" --pyi_out="$$fresh" --grpc_python_out="$$fresh" && \
	diff -r -x '*.proto' -x '__*' "$$fresh/policyfuzz_protos/v1" protos/policyfuzz_protos/v1

platforms: install
	$(BIN)/python scripts/check_platforms.py
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32

reference: install
	$(BIN)/python -m scripts.reference

protos: $(GENERATOR)/.installed
	$(PROTOC) --python_out=protos --pyi_out=protos --grpc_python_out=protos

bench: install
	$(PIP) --editable '.[bench]'
	$(BIN)/python -m benchmarks $(BENCH)

reproduce: install
	set -e; for name in $(STUDIES); do \
		$(BIN)/policyfuzz study studies/$$name.yaml --out campaigns/reproduce/$$name-tests; \
		$(BIN)/policyfuzz study studies/$$name.yaml --out campaigns/reproduce/$$name-$(TIME) --time $(TIME); \
	done

constraints: install
	$(BIN)/python scripts/pin.py

pcla:
	@bash scripts/fetch_pcla.sh "$(PCLA)" "$(PCLA_PYTHON)" "$(BIN)/python"

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.[dev]'
	touch $@

# Bundled agents are converted already, so the demo needs no torch, which is gigabytes.
$(DEMO)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(DEMO)
	sed -n '/^dependencies/,/^]/s/^ *"\(.*\)",/\1/p' pyproject.toml \
		| grep -v -E '^(torch|stable-baselines3|sb3-contrib)' > $(DEMO)/requirements.txt
	$(DEMO)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --requirement $(DEMO)/requirements.txt pygame-ce
	$(DEMO)/bin/python -m pip install --quiet --no-deps --editable .
	touch $@

$(GENERATOR)/.installed:
	$(PYTHON) -m venv $(GENERATOR)
	$(GENERATOR)/bin/python -m pip install --quiet grpcio-tools==1.66.2
	touch $@
