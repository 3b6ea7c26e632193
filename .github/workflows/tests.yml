name: tests

on: [push, pull_request]

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Let `unstuck why` read other processes
        if: runner.os == 'Linux'
        run: sudo sysctl kernel.yama.ptrace_scope=0
      - run: python -m pip install -e ".[test]"
      - run: python -m pytest -n 2
