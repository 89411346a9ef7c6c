PYTHON ?= python3
# Choose a build of torch here, as in `make test TORCH=torch==2.13.0`.
TORCH ?= torch
BIN := .venv/bin

.PHONY: demo test lint docs bench bench-quick

demo: .venv/.installed
	$(BIN)/graphon-mv verify --out out/demo --overwrite

test: .venv/.installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: .venv/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-docs
	$(BIN)/sphinx-build --fail-on-warning --quiet docs docs/_build

bench: .venv/.installed-bench
	$(BIN)/python benchmarks/run.py

bench-quick: .venv/.installed-bench
	$(BIN)/python benchmarks/run.py --quick

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-%: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
