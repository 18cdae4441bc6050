#!/bin/sh
# Fails if an instruction set's object file shares a function with the rest of the program.
set -eu
nm=$1 isa=$2 object=$3
symbols=$("$nm" --demangle --defined-only "$object")
echo "$symbols" | grep -q "simd::$isa::kKernels"
! echo "$symbols" | grep ' [TW] ' | grep -v "simd::$isa::"
