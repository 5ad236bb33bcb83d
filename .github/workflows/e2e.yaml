name: e2e

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:

permissions:
  contents: read

concurrency:
  group: e2e-${{ github.ref }}
  cancel-in-progress: true

jobs:
  kind:
    strategy:
      fail-fast: false
      matrix:
        scope: [cluster, listed]
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - uses: helm/kind-action@v1
        with:
          install_only: true
          version: v0.31.0
      - name: Install Rust, and the programs that go into the test images
        run: |
          rustup default 1.95
          sudo apt-get update -qq
          sudo apt-get install -qq busybox-static nftables
          sudo sysctl fs.inotify.max_user_instances=512
      # The step's own limit comes before the job's, which leaves the time to save the logs.
      - name: Run the suite
        timeout-minutes: 60
        env:
          SCOPE: ${{ matrix.scope }}
        run: |
          eval "$(.ci/install --no-packages)"
          e2e/run kind "$SCOPE"
      # A run that was killed could not export its nodes' logs, and has left its cluster behind.
      - name: Export the logs of a cluster that is still there
        if: failure() || cancelled()
        run: |
          for name in $(kind get clusters); do
            kind export logs --name "$name" "target/e2e/logs/$name"
          done
      - uses: actions/upload-artifact@v4
        if: failure() || cancelled()
        with:
          name: logs-${{ matrix.scope }}
          path: target/e2e/logs
