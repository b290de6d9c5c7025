# Each target sets up $(VENV) first, with only the packages that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --dist worksteal
NATIVE := $(shell find common_src cpu_src cuda_src pytensor_ops benchmarks tests -path '*/_native/include' \
  -prune -o \( -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' \) -print)
BUILT_FROM := CMakeLists.txt setup.py pyproject.toml $(filter-out benchmarks/% tests/%,$(NATIVE))
# Where the demo runs, cpu or cuda; the driver's CUDA, 12 or 13; the rehearsal's environment;
# and the jobs of the GPU check.
DEVICE ?= cpu
CUDA ?= 13
GPU_VENV ?= .venv-gpu
JOBS ?= tests sanitizer benchmark
# Prints the package's requirements with some extras. Installing '.[extra]' would compile it again.
REQUIREMENTS := -c 'import sys, tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
  print(*sum((p["optional-dependencies"][e] for e in sys.argv[1:]), p["dependencies"]), sep="\n")'

.PHONY: build demo test test-slow sanitize stress portability notebooks pymc-notebook docs
.PHONY: bench bench-drop-in bench-cliffs bench-pymc bench-host
.PHONY: gpu-measures gpu-kit gpu-wheels gpu-check gpu-rehearsal lint format clean
.PRECIOUS: $(VENV)/.extra-%

build: $(VENV)/.built

demo: $(VENV)/.built $(VENV)/.extra-demo $(if $(filter cuda,$(DEVICE)),$(VENV)/.cuda$(CUDA))
	$(BIN)/python examples/attention_digits.py --device $(DEVICE) $(ARGS)

test: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.pycuda
	$(PYTEST) -m 'not slow' --hypothesis-profile=quick $(ARGS)

# What `make test` leaves out, and its property tests again with more examples.
test-slow: $(VENV)/.built-all $(VENV)/.extra-test $(VENV)/.pycuda
	$(PYTEST) -m 'slow or hypothesis' $(ARGS)

sanitize: $(VENV)/.built-all $(VENV)/.extra-test
	$(BIN)/python -m tests.builds sanitized

stress: $(VENV)/.built-all $(VENV)/.extra-test
	$(BIN)/python -m tests.support.stress $(ARGS)

portability: $(VENV)/.built-all $(VENV)/.extra-test
	$(BIN)/python -m tests.builds clang aarch64

# PyMC needs Python 3.12, so under 3.11 its notebook gets an environment of its own.
notebooks: $(VENV)/.built $(VENV)/.extra-notebooks $(VENV)/.extra-notebook-torch
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python notebooks/run.py 1 2 3 4 6 7 8 9 $(ARGS)
	if $(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then \
	  $(MAKE) pymc-notebook; \
	else newer=$$(.ci/find-python 3.12) && $(MAKE) pymc-notebook PYTHON="$$newer" VENV=.venv-3.12; fi

pymc-notebook: $(VENV)/.built $(VENV)/.extra-notebooks $(VENV)/.extra-notebook-pymc
	$(BIN)/python notebooks/run.py 5 $(ARGS)

# These two variables would slow the peers' BLAS.
bench: $(VENV)/.built $(VENV)/.extra-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/run.py $(ARGS)

bench-cliffs: $(VENV)/.built $(VENV)/.extra-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/cliffs.py $(ARGS)

bench-host: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.pycuda
	CUDA_SIM_DRY=1 CUDA_SIM_MEMORY=16000000000 PYTHON=$(BIN)/python tests/cuda_sim/run \
	  $(BIN)/python benchmarks/gpu_host.py

# These two need Python 3.12 or newer, as PyMC does.
bench-drop-in: $(VENV)/.built $(VENV)/.extra-bench-drop-in
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/drop_in.py $(ARGS)

bench-pymc: $(VENV)/.built $(VENV)/.extra-bench-drop-in
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/native_pymc.py

# Only Python 3.12 or newer gets the disassembler.
gpu-measures: $(VENV)/.built $(VENV)/.extra-test $(VENV)/.pycuda
	$(BIN)/python -m tests.cuda_measure $(ARGS)

# The kit is for the card's machine, so it is built with that machine's Python.
KIT_PYTHON ?= 3.12
gpu-kit:
	python=$$(.ci/find-python $(KIT_PYTHON)) && \
	  $(MAKE) .venv-$(KIT_PYTHON)/.built-all PYTHON="$$python" VENV=.venv-$(KIT_PYTHON)
	.venv-$(KIT_PYTHON)/bin/python -m tests.gpu_check.kit gpu-kit.tar.gz --cuda $(CUDA)

gpu-wheels: gpu-kit

# Offline, with $(PYTHON) as it is.
gpu-check:
	@test -f gpu-kit.tar.gz || { echo "Run 'make gpu-kit' first, with a network."; exit 1; }
	rm -rf build/gpu-kit && mkdir -p build && tar -xf gpu-kit.tar.gz -C build
	PYTHON=$(PYTHON) build/gpu-kit/run $(SIMULATED) $(JOBS) $(ARGS)

gpu-rehearsal: gpu-kit $(GPU_VENV)/.machine
	$(MAKE) gpu-check PYTHON=$(abspath $(GPU_VENV))/bin/python SIMULATED=--simulated

# Only what the card's machine has, so that anything missing from the kit shows.
$(GPU_VENV)/.machine: pyproject.toml
	$$(.ci/find-python $(KIT_PYTHON)) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb")); \
	  print(*p["project"]["optional-dependencies"]["gpu-machine"], sep="\n")' \
	  | $(GPU_VENV)/bin/pip install --quiet --requirement /dev/stdin
	@touch $@

# It needs no native build. Every page is read afresh, so that a repeated run repeats its warnings.
docs: $(VENV)/.extra-docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/site
	@echo "Open build/site/README.html"

lint: $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.extra-lint
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf $(VENV) $(GPU_VENV) build dist *.egg-info pytensor_ops/_native/*.so \
	  pytensor_ops/_native/include

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
	  "pytensor_ops needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# The build tools are kept in $(VENV), so that a rebuild does not fetch them again.
$(VENV)/.tools: pyproject.toml | $(BIN)/pip
	$(BIN)/python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb")); \
	  print(*p["build-system"]["requires"], sep="\n")' \
	  | $(BIN)/pip install --quiet --requirement /dev/stdin
	@touch $@

# Only the kernels that this machine would choose, which takes half the time.
$(VENV)/.built: $(BUILT_FROM) $(VENV)/.tools
	@echo "Building the package. The first time, that takes a few minutes."
	@rm -f $@-all
	PYTENSOR_OPS_BUILD_ISAS=$${PYTENSOR_OPS_BUILD_ISAS:-native} \
	  $(BIN)/pip install --quiet --no-build-isolation --editable .
	@touch $@

# The kernels of every instruction set, as `pip install` builds them.
$(VENV)/.built-all: $(BUILT_FROM) $(VENV)/.tools
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	@touch $@ $(VENV)/.built

$(VENV)/.extra-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python $(REQUIREMENTS) $* > $@.txt
	@# PyTorch first and apart: its CUDA build pins another NVRTC than the tests do.
	sed -n '/^torch/p' $@.txt | $(BIN)/pip install --quiet --requirement /dev/stdin pip
	sed '/^torch/d' $@.txt | $(BIN)/pip install --quiet --requirement /dev/stdin
	@touch $@

# For the simulated driver, which is of CUDA 13 and runs on Linux.
$(VENV)/.pycuda: pytensor_ops/cuda/build_pycuda.py | $(VENV)/.extra-test
	[ "$$(uname)" != Linux ] || $(BIN)/python $< --cuda 13
	@touch $@

$(VENV)/.cuda$(CUDA): $(VENV)/.extra-cuda$(CUDA) $(VENV)/.extra-cuda$(CUDA)-libraries
	$(BIN)/python pytensor_ops/cuda/build_pycuda.py --cuda $(CUDA)
	@touch $@
