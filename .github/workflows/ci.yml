name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  all-checks:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    container:
      image: python:3-bookworm # the Makefile gets the interpreter that .python-version names
      options: --cap-add SYS_ADMIN --cap-add SYS_PTRACE # for the tests' network namespace and strace
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: bash .ci/run # make lint, make test and make test-all
  installed-demo:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 15
    strategy:
      matrix:
        include:
          - { system: ubuntu-22.04, python: "3.10", numpy: "numpy<2" }
          - { system: ubuntu-24.04-arm, numpy: numpy } # with .python-version
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          python-version-file: .python-version # used where python-version is empty
      - run: pip install . "${{ matrix.numpy }}"
      - run: neophobe demo
        working-directory: ${{ runner.temp }}
