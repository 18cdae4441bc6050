# Each target sets up what it needs in .venv and build/. PYTHON chooses the interpreter.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
# One architecture builds several times faster than a release's four.
export CUDAARCHS ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo native || echo 90)

PIP = $(VENV)/bin/python -m pip --quiet --disable-pip-version-check
CONFIGURE = cmake -S . -G Ninja --log-level=WARNING -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	-DCMAKE_PREFIX_PATH=$(abspath build/googletest/usr)
CPP_FILES = $(shell find include src tests benchmarks examples \
	-name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-python test-cpp test-other-cpus bench bench-cpp lint format build clean

demo: build
	python examples/round_trip.py

test: test-cpp test-python

test-python: build $(VENV)/has-test
	python -m pytest --quiet -n auto --maxprocesses 4

test-cpp: build/tests/build.ninja
	cmake --build build/tests
	ctest --test-dir build/tests --output-on-failure --parallel 4
	tests/cpp/check_install.sh build/install

# Needs qemu-user, g++-aarch64-linux-gnu and googletest from Debian.
test-other-cpus: $(VENV)/has-build
	tests/cpp/check_other_cpus.sh build/other

bench: build
	python -m benchmarks $(ARGS)

bench-cpp: $(VENV)/has-build
	$(CONFIGURE) -B build/bench -DTOKENYARD_BENCHMARKS=ON -DTOKENYARD_CUDA=OFF
	cmake --build build/bench
	build/bench/benchmarks/cpp/kernels $(ARGS)

lint: build build/tests/build.ninja $(VENV)/has-lint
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

build: $(VENV)/has-build
	$(PIP) install --no-build-isolation --editable . -Cbuild-dir=build/python \
		-Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON

clean:
	rm -rf build

build/tests/build.ninja: | $(VENV)/has-build
	tools/get-googletest build/googletest
	$(CONFIGURE) -B build/tests -DTOKENYARD_TESTS=ON -DTOKENYARD_SANITIZE=ON

$(VENV)/has-%: pyproject.toml | $(VENV)/has-pip
	@echo "Installing the $* dependencies"
	$(PIP) install --group $*
	@touch $@

$(VENV)/has-pip:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --upgrade 'pip>=25.1'
	@touch $@
