# `make test` and `make demo` do their own set-up: they need only Python 3.11+ and a C++ compiler.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install test test-cpu test-gpu demo lint types clean
install: .venv/built

# torch goes first, so that nothing else pulls in another build of it.
.venv/tools: constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	$(PIP) scikit-build-core nanobind cmake ninja
	touch $@

.venv/built: .venv/tools pyproject.toml CMakeLists.txt $(shell find kernels/csrc -type f)
	$(PIP) --no-build-isolation --editable ".[serve,quantised,dev]"
	touch $@

# Apart from the environment, so that all other tests run without it. It exists only for Linux.
.venv/triton: .venv/tools
	$(PIP) --no-deps --upgrade --target $@ triton
	touch $@

test: test-cpu $(if $(filter Linux,$(shell uname)),test-gpu)

# Most of the time goes to tracing, on one core. Idle threads sleep, to leave the others' cores free.
test-cpu: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest $(IN_PARALLEL) --ignore tests/gpu

# Once in the interpreter, and once compiled.
test-gpu: export PYTHONPATH := $(CURDIR)/.venv/triton
test-gpu: export OMP_NUM_THREADS := 1
test-gpu: install .venv/triton
	TRITON_INTERPRET=1 $(BIN)/pytest $(IN_PARALLEL) tests/gpu
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 tests/gpu

demo: install
	$(BIN)/python examples/demo.py

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow the editable install, so it reads the package through a tree of links.
types:
	mkdir -p build/types/fxlathe
	find build/types -xtype l -delete
	ln -sf $(addprefix $(CURDIR)/,$(wildcard api/fxlathe/* serving generation backends checkpoints compression sharding_prop passes formats kernels)) build/types/fxlathe/
	cd build/types && $(CURDIR)/$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml --strict -p fxlathe

clean:
	rm -rf .venv build
