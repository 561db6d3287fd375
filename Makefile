# `make test` and `make demo` do their own set-up: they need only Python 3.11+ and a C++ compiler.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install test demo lint types clean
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

# Most of the time goes to tracing, on one core. Idle threads sleep, to leave the others' cores free.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest $(IN_PARALLEL)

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
