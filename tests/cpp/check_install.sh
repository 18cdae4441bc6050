#!/bin/sh
# Installs the given build, then builds and runs the examples against that, away from the source tree.
set -eu
build=$1
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
cmake --install "$build" --prefix "$outside/first" >/dev/null
mv "$outside/first" "$outside/prefix"
cp -r examples/cpp "$outside/source"
cmake -S "$outside/source" -B "$outside/build" -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH="$outside/prefix"
cmake --build "$outside/build"
"$outside/build/on_cpu"
"$outside/build/decode"
"$outside/build/packed_block"
"$outside/build/train"
if [ -x "$outside/build/on_cuda" ] && nvidia-smi -L >/dev/null 2>&1; then "$outside/build/on_cuda"; fi
