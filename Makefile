# Each target sets up what it needs in .venv and build/. PYTHON chooses the interpreter.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
# One architecture builds several times faster than a release's four.
export CUDAARCHS ?= $(if $(HAS_GPU),native,90)
PACKAGE_BUILD = build/python
BOUNDED_WAITS ?= ON
export TOKENYARD_CHECK_PTXAS ?= OFF

PIP = $(VENV)/bin/python -m pip --quiet --disable-pip-version-check
CONFIGURE = cmake -S . -G Ninja --log-level=WARNING -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	-DCMAKE_PREFIX_PATH=$(abspath build/googletest/usr)
CPP_FILES = $(shell find include src tests benchmarks examples \
	-name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-python test-cpp test-other-cpus test-oldest-nvcc test-package soak dist bench bench-cpp lint format build peers cpp clean

ifndef HAS_GPU
demo: export TOKENYARD_CUDA = OFF
demo: PACKAGE_BUILD = build/cpu-only
endif
demo: build
	$(if $(HAS_GPU),,@echo "There is no GPU here, so this build leaves CUDA out. 'make build' includes it.")
	python examples/round_trip.py

test: test-cpp test-python

test-python: build peers $(VENV)/has-test
	python -m pytest --quiet -n auto --maxprocesses 4 --dist loadgroup

test-cpp: build/sanitized/build.ninja cpp
	cmake --build build/sanitized
	ctest --test-dir build/sanitized --output-on-failure --parallel 4
	ctest --test-dir build/cpp --output-on-failure --tests-regex gpu
	tests/cpp/check_install.sh build/cpp

# Needs qemu-user, g++-aarch64-linux-gnu and googletest from Debian.
test-other-cpus: cpp
	tests/cpp/check_other_cpus.sh build/cpp build/aarch64

# Needs a GPU.
soak: build
	python tests/soak.py $(ARGS)

# Compiles the Hopper kernels with the oldest nvcc that is supported. Needs micromamba.
test-oldest-nvcc: build/oldest-nvcc | $(VENV)/has-tools
	env -u CUDAFLAGS $(CONFIGURE) -B build/oldest -DCMAKE_CUDA_COMPILER=$(abspath $<)/bin/nvcc \
		-DCMAKE_CUDA_ARCHITECTURES=90 -DTOKENYARD_CHECK_PTXAS=ON
	cmake --build build/oldest --target tokenyard_sm90

build/oldest-nvcc:
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge \
		cuda-nvcc-impl=12.4 cuda-cudart-dev=12.4 cuda-cudart-static=12.4

# A release's sdist, and the wheel from it, with code for every GPU.
dist: $(VENV)/has-tools $(VENV)/has-build
	rm -rf dist
	env -u CUDAARCHS TOKENYARD_CHECK_PTXAS=ON python -m build --no-isolation

test-package: dist
	PYTHON=$(PYTHON) tools/check-package

bench: build peers $(VENV)/has-test
	python -m benchmarks $(ARGS)

bench-cpp: $(VENV)/has-tools
	$(CONFIGURE) -B build/bench -DTOKENYARD_BENCHMARKS=ON -DTOKENYARD_CUDA=OFF
	cmake --build build/bench
	build/bench/benchmarks/cpp/kernels $(ARGS)

lint: build build/sanitized/build.ninja $(VENV)/has-lint
	@cmake --build build/sanitized --target build.ninja >/dev/null
	ruff check
	ruff format --check
	mypy
	@echo clang-format
	@clang-format --dry-run --Werror $(CPP_FILES)
	@echo clang-tidy
	@tools/clang-tidy $(CPP_FILES)

format: $(VENV)/has-lint
	ruff format
	@clang-format -i $(CPP_FILES)

build: $(VENV)/has-tools $(VENV)/has-build
	$(PIP) install --no-build-isolation --editable . -Cbuild-dir=$(PACKAGE_BUILD) \
		-Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON

peers: build/peers/complete

build/peers/complete: pyproject.toml | $(VENV)/has-pip
	rm -rf $(@D)
	$(PIP) install --no-deps --no-compile --ignore-requires-python --target $(@D) --group peers
	@touch $@

clean:
	rm -rf build dist

cpp: | build/googletest
	$(CONFIGURE) -B build/cpp -DTOKENYARD_TESTS=ON -DTOKENYARD_EMULATOR=OFF \
		-DTOKENYARD_BOUNDED_WAITS=$(BOUNDED_WAITS) -DTOKENYARD_CHECK_PTXAS=$(TOKENYARD_CHECK_PTXAS)
	cmake --build build/cpp

build/sanitized/build.ninja: | build/googletest
	$(CONFIGURE) -B build/sanitized -DTOKENYARD_TESTS=ON -DTOKENYARD_SANITIZE=ON -DTOKENYARD_CUDA=OFF

build/googletest: | $(VENV)/has-tools
	tools/get-googletest $@

$(VENV)/has-%: pyproject.toml | $(VENV)/has-pip
	@echo "Installing the $* dependencies"
	$(PIP) install --group $*
	@touch $@

$(VENV)/has-pip:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --upgrade 'pip>=25.1'
	@touch $@
