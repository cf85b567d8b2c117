# Each target first makes VENV from PYTHON (3.11 or later), with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = "$(BIN)/python" -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test lint bench

demo: $(VENV)/.installed
	"$(BIN)/jaxplan" run configs/predator_prey.yaml

test: $(VENV)/.installed-dev
	"$(BIN)/python" -m pytest -n auto --dist loadgroup $(PYTEST_ARGS)

bench: $(VENV)/.installed-bench
	"$(BIN)/python" -m experiments.benchmarks $(BENCH_ARGS)
	"$(BIN)/python" -m experiments.benchmarks.shell
	"$(BIN)/python" -m experiments.benchmarks.sweeps

lint: $(VENV)/.installed-dev
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

$(VENV)/.created:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "jaxplan needs Python 3.11 or later. Choose one with make PYTHON=..." >&2; exit 1; }
	"$(PYTHON)" -m venv "$(VENV)"
	@touch "$@"

$(VENV)/.installed: $(VENV)/.created pyproject.toml constraints.txt
	$(INSTALL) -e .
	@touch "$@"

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) -e '.[dev]'
	@touch "$@"

$(VENV)/.installed-bench: $(VENV)/.installed
	$(INSTALL) -e '.[bench]'
	@touch "$@"
