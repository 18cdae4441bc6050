#!/bin/sh
# Runs a CUDA compilation, and fails if ptxas reports what would silently slow Hopper's GEMM down:
# wgmma instructions that wait for each other, or registers spilled to memory.
report=$("$@" 2>&1)
status=$?
[ -z "$report" ] || printf '%s\n' "$report"
if printf '%s\n' "$report" | grep -q -e 'Potential Performance Loss' -e 'spilled to local memory'; then
  echo "tokenyard: this nvcc makes slow code of a Hopper kernel, and TOKENYARD_CHECK_PTXAS is ON." >&2
  exit 1
fi
exit $status
