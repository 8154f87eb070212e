PYTHON ?= python3
BIN := .venv/bin
# Python compiles only the modules that it imports, which takes far less time than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench

demo: .venv/installed
	$(BIN)/tiltlm generate "Cryptography is used by" --niwf --compare -n 3 --seed 0 --stop .

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/installed
	$(BIN)/pytest benchmarks --benchmark-columns=min,median,max,rounds $(ARGS)

.venv/installed: pyproject.toml setup.py constraints.txt $(wildcard kernels/tiltlm_kernels/*.h kernels/tiltlm_kernels/*/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	touch $@
