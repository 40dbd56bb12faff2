name: test

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Install what the runner lacks
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends nghttp2-client
      - name: Allow the user namespaces that some tests run in
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  kind:
    # The runner has Docker and kind, and the nodes pull vLLM's CPU image and its model. It has no
    # istioctl or GATEWAY_CRDS, so the tests behind Istio are skipped.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make e2e-kind
