name: test
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      CLUSTER_PROVIDER: kind
    steps:
    - uses: actions/checkout@v5
      with:
        fetch-depth: 0 # the upgrade test builds the last release from history
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - uses: mamba-org/setup-micromamba@v2
    - name: Make room for the worker image on four nodes
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
    - run: make test
