name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
        targets: [lint test test-manual test-oldest, test-faults]
        include:
          - { python: "3.13", targets: coverage }
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # the upgrade test runs the first release
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update && sudo apt-get install --yes postgresql pgbouncer
      - uses: mamba-org/setup-micromamba@v3
      - run: make ${{ matrix.targets }}

  real-broker:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: docker compose --file examples/compose/compose.yaml up --wait broker
      - run: make setup
      - run: .venv/bin/pytest tests/e2e
        env:
          TEST_BROKER_URL: tcp://127.0.0.1:55554
      - if: failure()
        run: docker compose --file examples/compose/compose.yaml logs broker

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: sudo apt-get update && sudo apt-get install --yes postgresql
      - run: make test-image test-sam

  arm64:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: sudo apt-get update && sudo apt-get install --yes postgresql
      - run: make test-image

  # A release waits for this workflow, so an image that fails here is never published.
  vulnerabilities:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.11", "3.12", "3.13"]
        variant: ["", "-full"]
    steps:
      - uses: actions/checkout@v5
      - run: make image IMAGE=scanned:local BASE_IMAGE=python:${{ matrix.python }}-slim VARIANT=${{ matrix.variant }}
      - uses: anchore/scan-action@v7
        with:
          image: scanned:local
          config: .github/grype.yaml
          severity-cutoff: high
          only-fixed: true
          output-format: table

  laptops:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install .
      - run: sam-langgraph init my-agent
      - run: sam-langgraph check my-agent
      - run: echo marmalade | sam-langgraph dev my-agent | grep 'You said. marmalade'

  deploy:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # uv cannot install from a shallow clone
      - uses: mamba-org/setup-micromamba@v3
      - run: make test-deploy

  cluster:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # it upgrades from the last release
      - run: sudo apt-get update && sudo apt-get install --yes postgresql
      - uses: azure/setup-helm@v5
      - uses: helm/kind-action@v1
        with:
          cluster_name: kind
      - run: make test-cluster CLUSTER_LOAD='kind load docker-image'
