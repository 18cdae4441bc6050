#!/bin/sh
# Fails if an instruction set's object files share a function with the rest of the program.
set -eu
nm=$1 isa=$2
shift 2
symbols=$("$nm" --demangle --defined-only "$@")
echo "$symbols" | grep -q "simd::$isa::kKernels"
! echo "$symbols" | grep ' [TW] ' | grep -v "simd::$isa::"
