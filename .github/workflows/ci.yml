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
        targets: [lint test test-other-cpus, test-package]
    steps:
      - uses: actions/checkout@v4
      - name: Make room for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - name: Install the system packages
        run: |
          sudo apt-get update
          sudo apt-get install -y python3-venv nvidia-cuda-toolkit g++-12 qemu-user \
            g++-aarch64-linux-gnu googletest libgmock-dev libbenchmark-dev
      - run: make ${{ matrix.targets }}
        env:
          CXX: g++-12
          CUDAHOSTCXX: g++-12
