name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    # The runner has no GPU: CUDA is compiled, and its source is tested in the emulator.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make test-package]
    steps:
      - uses: actions/checkout@v4
      - name: Make room for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: mamba-org/setup-micromamba@v2
      - name: Install nvcc 13
        run: |
          micromamba create --yes --prefix "$HOME/cuda" --channel conda-forge \
            cuda-nvcc-impl=13.0 cuda-cudart-dev=13.0 cuda-cudart-static=13.0 libcurand-dev
          echo "$HOME/cuda/targets/x86_64-linux/bin" >>"$GITHUB_PATH"
      - run: ${{ matrix.command }}
