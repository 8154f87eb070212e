PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
# Python compiles only the modules that it imports, which takes far less time than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint docs bench wheel

demo: .venv/core
	@echo "Loading GPT-2. The first time, that downloads 550 MB."
	$(BIN)/tiltlm generate "Cryptography is used by" --niwf --compare -n 3 --seed 0 --stop . --dtype float32

test: .venv/installed
	$(PYTEST) -m "not slow"

test-all: .venv/clients
	$(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/installed
	$(BIN)/mkdocs build --strict

bench: .venv/installed
	$(BIN)/pytest benchmarks --benchmark-columns=min,median,max,rounds $(ARGS)

wheel: .venv/installed
	rm -rf build
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build/wheel .
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist build/wheel/*.whl

INSTALL_FROM := pyproject.toml setup.py constraints.txt $(wildcard kernels/tiltlm_kernels/*.h kernels/tiltlm_kernels/*/*.[ch])

.venv/core: $(INSTALL_FROM)
	@echo "Installing tiltlm and torch into .venv, with none of the extras."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -c constraints.txt -e .
	touch $@

.venv/installed: $(INSTALL_FROM)
	@echo "Installing tiltlm into .venv, with the extras and the tools for development."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	touch .venv/core $@

.venv/clients: .venv/installed
	@echo "Installing the client libraries that the slow tests run against the server."
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev,test-clients]"
	touch $@
