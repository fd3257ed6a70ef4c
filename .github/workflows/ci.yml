name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session: [lint, types, build, tests, torch(2.4), torch(2.16)]
    steps: &run-the-session
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install "nox[uv]"
      - run: nox -s "${{ matrix.session }}"
        env:
          PIP_NO_CACHE_DIR: "1"  # a runner's disk does not hold torch's CUDA libraries twice

  rehearsal:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install "nox[uv]"
      - run: nox -s hardware -- --device cpu

  weekly:
    name: ${{ matrix.session }}
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session:
          [torch(2.5), torch(2.6), torch(2.7), torch(2.8), torch(2.9), torch(2.10), torch(2.11), torch(2.12),
           torch(2.14), torch(2.15), nightly]
    steps: *run-the-session

  thorough:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install "nox[uv]"
      - run: nox -s tests -- --thorough
