name: GPU tests

# Never on pull requests, which would run anybody's code on these machines.
on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: [self-hosted, linux, "${{ matrix.vendor }}"]
    timeout-minutes: 90
    concurrency: gpu-tests-${{ matrix.vendor }}
    strategy:
      fail-fast: false
      matrix:
        # The benchmarks' peers bring PyTorch, without which its tests are skipped.
        include:
          - vendor: nvidia
            peers: ${{ vars.NVIDIA_PEERS }}
          - vendor: amd
            peers: ${{ vars.AMD_PEERS }}
    defaults:
      run:
        shell: bash  # With pipefail.
    steps:
      - uses: actions/checkout@v4

      - name: Install
        id: install
        env:
          PEERS: ${{ matrix.peers }}
        run: |
          scripts/setup
          read -ra peers <<<"$PEERS"
          if ((${#peers[@]})); then .venv/bin/python -m pip install "${peers[@]}"; fi

      # This fails on a runner whose card does not open, where the tests would all be skipped.
      - name: Check the card
        run: .venv/bin/opforge doctor --check | tee -a "$GITHUB_STEP_SUMMARY"

      - name: Test
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: scripts/test -m gpu -rfEs
