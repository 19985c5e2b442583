name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tox:
    name: ${{ matrix.env }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {env: py311, python: "3.11", os: ubuntu}
          - {env: py312, python: "3.12", os: ubuntu}
          - {env: py313, python: "3.13", os: ubuntu}
          - {env: py314, python: "3.14", os: ubuntu}
          - {env: py314t, python: "3.14t", os: ubuntu}
          - {env: py314, python: "3.14", os: macos}
          - {env: py314, python: "3.14", os: windows}
          - {env: oldest, python: "3.11", os: ubuntu}
          - {env: lint, python: "3.11", os: ubuntu}
          - {env: docs, python: "3.11", os: ubuntu}
          - {env: gpu-emulated, python: "3.11", os: ubuntu}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: |
            setup.cfg
            tox.ini
      - name: Install cJSON, for the C program in the docs
        if: runner.os == 'Linux' && startsWith(matrix.env, 'py')
        run: sudo apt-get update && sudo apt-get install --yes libcjson-dev
      - run: python -m pip install tox
      - run: tox run --skip-missing-interpreters false -e "$ENVIRONMENT"
        shell: bash
        env:
          ENVIRONMENT: ${{ matrix.env }}
