# `make demo` and `make test` set up everything that they need in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE = $(shell find include csrc tests benchmarks -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo test test-full lint format bench wheel gpu-check clean

$(VENV)/.ready: requirements-dev.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile -r requirements-dev.txt
	$(BIN)/python -c "import sysconfig; open(sysconfig.get_path('purelib') + '/fused_optim.pth', 'w').write('$(CURDIR)/optim')"
	touch $@

# One CUDA architecture keeps the build short: those of this machine's GPUs, or else 9.0.
GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | sed -n '/^[0-9.]*$$/p')
build test test-full gpu-check: export TORCH_CUDA_ARCH_LIST ?= $(or $(sort $(GPUS)),9.0)
build: $(VENV)/.ready
	$(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	$(BIN)/python examples/digits.py

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/python -m tools.tidy

test: lint
	$(BIN)/pytest -n 2 --dist loadgroup

test-full: test
	$(BIN)/pytest -m slow

format: $(VENV)/.ready
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	@echo clang-format; $(BIN)/clang-format -i $(NATIVE)

bench: build
	$(BIN)/python -m benchmarks $(ARGS)

# For every GPU and each supported torch, or for the releases of torch that ARGS names.
wheel: $(VENV)/.ready
	$(BIN)/python -m tools.make_wheel $(ARGS)

# Uses the Python at hand and installs nothing. ARGS may name parts, or --rehearse without a GPU.
gpu-check:
	$(PYTHON) -m tools.gpu_check $(ARGS)

clean:
	rm -rf build dist optim/fused_optim/lib optim/fused_optim/glue optim/.fused_optim_cache
