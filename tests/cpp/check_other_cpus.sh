#!/bin/sh
# Runs the CPU tests under qemu: on an x86 without AVX, and cross-built for aarch64.
set -eu
build=$1
make_tests() {
  name=$1
  shift
  cmake -S . -B "$build/$name" -G Ninja --log-level=WARNING -DTOKENYARD_TESTS=ON \
    -DTOKENYARD_CUDA=OFF -DTOKENYARD_EMULATOR=OFF "$@"
  cmake --build "$build/$name"
}

make_tests x86
qemu-x86_64 -cpu Nehalem "$build/x86/tests/cpp/host_tests" --gtest_brief=1
TOKENYARD_CPU_ISA=avx2 qemu-x86_64 -cpu Nehalem "$build/x86/tests/cpp/host_tests" \
  --gtest_filter='Isa*' | grep "'avx2', which this CPU lacks"

# This build also covers threads without OpenMP.
make_tests arm -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
  -DTOKENYARD_OPENMP=OFF -DTOKENYARD_GOOGLETEST_SOURCE=/usr/src/googletest
qemu-aarch64 -L /usr/aarch64-linux-gnu "$build/arm/tests/cpp/host_tests" --gtest_brief=1
