#!/bin/sh
# Runs the CPU tests under qemu: an x86 build on a CPU without AVX, then a cross-build for aarch64.
set -eu
x86=$1 arm=$2
qemu-x86_64 -cpu Nehalem "$x86/tests/cpp/host_tests" --gtest_brief=1 --gtest_filter='-*/cpu'
TOKENYARD_CPU_ISA=avx2 qemu-x86_64 -cpu Nehalem "$x86/tests/cpp/host_tests" --gtest_filter='Isa*' |
  grep -q "'avx2', which this CPU lacks"

# This build also covers threads without OpenMP.
cmake -S . -B "$arm" -G Ninja --log-level=WARNING -Wno-deprecated \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
  -DTOKENYARD_TESTS=ON -DTOKENYARD_CUDA=OFF -DTOKENYARD_EMULATOR=OFF -DTOKENYARD_OPENMP=OFF \
  -DTOKENYARD_GOOGLETEST_SOURCE=/usr/src/googletest -DCMAKE_CXX_FLAGS_RELEASE='-O1 -DNDEBUG'
cmake --build "$arm"
qemu-aarch64 -L /usr/aarch64-linux-gnu "$arm/tests/cpp/host_tests" --gtest_brief=1 --gtest_filter='-*/cpu'
