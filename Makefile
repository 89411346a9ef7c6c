PYTHON ?= python3
# Choose a build of torch here, as in `make test TORCH=torch==2.13.0`.
TORCH ?= torch
# Choose the tests here, as in `make test-oldest TESTS=tests/native`.
TESTS ?= tests
# Where the environments of test-oldest and test-conda go. They take several GB.
STACKS ?= .venv/stacks
CONDA ?= micromamba
WORKERS ?= auto
# The seeds of the problems that `make stress` draws.
SEEDS ?= 0:500 100000:100210
# Its other checks, each a module of tests/stress with its arguments.
FURTHER := probes equations weak_orders response stability optima "networks saddles 200:250" \
	"networks labels 200:215" "network_verdicts drawn 100:108" "network_verdicts diabetes 1:2"
BIN := .venv/bin
PYTEST = -m pytest --numprocesses $(WORKERS) --maxprocesses 8 --dist worksteal $(TESTS)

.PHONY: demo test test-oldest test-conda stress lint docs bench bench-quick

demo: .venv/.installed
	$(BIN)/graphon-mv verify --out out/demo --overwrite

test: .venv/.installed-test
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

test-oldest: $(STACKS)/oldest/.installed
	OMP_NUM_THREADS=1 $(STACKS)/oldest/bin/python $(PYTEST)

test-conda: $(STACKS)/conda/.installed
	OMP_NUM_THREADS=1 $(STACKS)/conda/bin/python $(PYTEST)

stress: .venv/.installed-test
	PYTHONPATH=tests $(BIN)/python -m stress.run $(SEEDS)
	PYTHONPATH=tests $(BIN)/python tests/stress/verdicts.py
	PYTHONPATH=tests $(BIN)/python tests/stress/verdicts.py --default-sizes --seeds 3000 3050
	for check in $(FURTHER); do PYTHONPATH=tests $(BIN)/python -m stress.$$check || exit; done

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

# Every dependency at the lower bound that pyproject.toml declares. The test tools are recent.
$(STACKS)/oldest/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/python -m uv pip compile --quiet --resolution lowest-direct pyproject.toml > $(@D)/pins.txt
	$(@D)/bin/python -m uv pip install --quiet --constraint $(@D)/pins.txt --editable ".[test]"
	touch $@

$(STACKS)/conda/.created: .ci/conda.yml
	$(CONDA) env create --quiet --yes --prefix $(abspath $(@D)) --file $<
	touch $@

$(STACKS)/conda/.installed: $(STACKS)/conda/.created pyproject.toml
	$(@D)/bin/python -m pip install --quiet --editable ".[test]"
	touch $@
