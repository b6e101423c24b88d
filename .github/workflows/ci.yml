name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room for torch and the benchmark's files
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: mamba-org/setup-micromamba@v2  # with which scripts/setup installs llama.cpp
      - run: .ci/run

  wheel:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]  # x86-64, and Apple silicon
        python: ["3.10", "3.13"]
    defaults:
      run:
        shell: bash  # which stops at the first command that fails, on Windows too
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Build and install the wheel
        run: |
          python -m pip wheel --no-deps --wheel-dir dist .
          python -m pip install --only-binary :all: dist/*.whl
          rm -r streamconv  # so that every later step imports the installed package
      - name: Convert, verify and sample a small model
        run: python scripts/smoke_test.py
      - name: Check every cast on this processor
        run: |
          python -m pip install pytest
          python -m pytest -q tests/core/test_rounding.py
      - name: Check that numkong and torch work in one process
        if: runner.os == 'macOS'  # where a second OpenMP runtime aborts the process
        run: |
          python -m pip install torch
          python scripts/cast_with_torch.py numkong torch
          python scripts/cast_with_torch.py torch numkong
