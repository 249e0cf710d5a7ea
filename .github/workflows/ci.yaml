name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The tests install etcd, Kubernetes, Helm and Redis with it.
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run

  image:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      matrix:
        include:
          - {target: slim, imports: "lorakeet_cli.services.operator, lorakeet_cli.services.router"}
          - {target: agent, imports: "lorakeet_cli.services.agent, lorakeet_node_agent.main"}
    steps:
      - uses: actions/checkout@v5
      - name: Make room for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: docker build --target ${{ matrix.target }} --tag image .
      - name: Start it as the chart does
        run: >-
          docker run --rm --read-only --tmpfs /tmp --cap-drop ALL --entrypoint python image
          -c 'import ${{ matrix.imports }}'
