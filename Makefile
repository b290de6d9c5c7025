# Each target sets up $(VENV) first, with only the packages that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find cpu_src pytensor_ops benchmarks -name '*.cpp' -o -name '*.h')
BUILT_FROM := setup.py pyproject.toml $(filter-out benchmarks/%,$(NATIVE))

.PHONY: demo test bench lint format clean
.PRECIOUS: $(VENV)/.extra-%

demo: $(VENV)/.built $(VENV)/.extra-demo
	$(BIN)/python examples/attention_digits.py $(ARGS)

test: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

# These two variables would slow the peers' BLAS.
bench: $(VENV)/.built $(VENV)/.extra-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/run.py $(ARGS)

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
	rm -rf $(VENV) build dist *.egg-info pytensor_ops/_native/*.so

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
	  "pytensor_ops needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: $(BUILT_FROM) | $(BIN)/pip
	@echo "Installing the package; compiling its kernels takes a minute or two."
	$(BIN)/pip install --quiet --editable .
	@touch $@

# Installing '.[extra]' would compile the kernels again.
$(VENV)/.extra-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("$<", "rb"))["project"]; \
	  print(*project["dependencies"], *project["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	@touch $@
