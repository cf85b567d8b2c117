# Each target first makes VENV from PYTHON (3.11 or later), with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = "$(BIN)/python" -m pip install --quiet --disable-pip-version-check -c constraints.txt

# `make gpu` has an environment of its own. CUDA 13 needs a driver of version 580 or later.
GPU_VENV ?= .venv-gpu
GPU_PYTHON = XLA_PYTHON_CLIENT_PREALLOCATE=false "$(GPU_VENV)/bin/python"
DRIVER = $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null)
CUDA ?= $(shell [ "$(firstword $(subst ., ,$(DRIVER)))" -ge 580 ] 2>/dev/null && echo 13 || echo 12)
# The tests of the kernels' maths run on the host, whatever JAX's device is.
GPU_TESTS ?= tests/control tests/lowering/test_accelerators.py --ignore-glob='*/test_maths*'
GPU_TEST_SECONDS ?= 180

.PHONY: demo test lint docs bench gpu

demo: $(VENV)/.installed
	"$(BIN)/jaxplan" run configs/predator_prey.yaml

# Many tests start a process, which would otherwise parse the package again if Python may not cache.
test: $(VENV)/.installed-dev
	"$(BIN)/python" -m compileall -q jaxplan kernels/jaxplan_kernels
	"$(BIN)/python" -m pytest -n auto --dist loadgroup $(PYTEST_ARGS)

docs: $(VENV)/.installed
	"$(BIN)/python" docs/generate_api.py

bench: $(VENV)/.installed-bench
	"$(BIN)/python" -m experiments.benchmarks $(BENCH_ARGS)
	"$(BIN)/python" -m experiments.benchmarks.shell
	"$(BIN)/python" -m experiments.benchmarks.sweeps

# The races run even if a test fails, since time on a GPU is scarce.
gpu: $(GPU_VENV)/.installed-gpu
	$(GPU_PYTHON) -m experiments.benchmarks.gpu --check
	timeout --verbose --signal=INT --kill-after=10 $(GPU_TEST_SECONDS) \
		env $(GPU_PYTHON) -m pytest -n auto --maxprocesses 8 $(GPU_TESTS) $(PYTEST_ARGS); \
		tested=$$?; $(GPU_PYTHON) -m experiments.benchmarks.gpu $(GPU_ARGS) && exit $$tested

lint: $(VENV)/.installed-dev
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

$(VENV)/.created $(GPU_VENV)/.created:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "jaxplan needs Python 3.11 or later. Choose one with make PYTHON=..." >&2; exit 1; }
	"$(PYTHON)" -m venv "$(@D)"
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

# A release's CUDA plugin may come later than its JAX, so here pip chooses JAX's version.
# JAX starts only if CUPTI tells its version, which 13.0 does even with no driver, unlike 13.5.
$(GPU_VENV)/.installed-gpu: $(GPU_VENV)/.created pyproject.toml constraints.txt
	@nvidia-smi -L || { echo "make gpu needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 1; }
	grep -v -e '^jax==' -e '^jaxlib==' constraints.txt > "$(GPU_VENV)/constraints.txt"
	echo 'nvidia-cuda-cupti<13.1' >> "$(GPU_VENV)/constraints.txt"
	"$(GPU_VENV)/bin/python" -m pip install --quiet --disable-pip-version-check \
		-c "$(GPU_VENV)/constraints.txt" -e . 'jax[cuda$(CUDA)]' pytest pytest-xdist hypothesis mpmath
	@touch "$@"
