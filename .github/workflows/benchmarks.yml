name: Benchmarks

# Never on pull requests, which would run anybody's code on these machines.
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Make this run the baseline, even if it is slower or from another card
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  bench:
    runs-on: [self-hosted, linux, "${{ matrix.vendor }}"]
    timeout-minutes: 120
    concurrency: benchmarks-${{ matrix.vendor }}
    strategy:
      fail-fast: false
      matrix:
        # The repository's variables name the peers, as arguments to `pip install`.
        include:
          - vendor: nvidia
            peers: ${{ vars.NVIDIA_PEERS }}
          - vendor: amd
            peers: ${{ vars.AMD_PEERS }}
    steps:
      - uses: actions/checkout@v4

      - name: Install
        env:
          PEERS: ${{ matrix.peers }}
        run: |
          scripts/setup
          read -ra peers <<<"$PEERS"
          if ((${#peers[@]})); then .venv/bin/python -m pip install "${peers[@]}"; fi
          echo "$PWD/.venv/bin" >>"$GITHUB_PATH"

      - name: Measure
        run: opforge bench --json build/bench/new.json --chart build/bench/new.svg

      - name: Post the table
        if: ${{ !cancelled() && hashFiles('build/bench/new.json') != '' }}
        run: opforge bench show build/bench/new.json --markdown >>"$GITHUB_STEP_SUMMARY"

      - name: Keep the results
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: benchmarks-${{ matrix.vendor }}
          path: build/bench
          overwrite: true

      - name: Fetch the baseline
        uses: actions/cache/restore@v4
        with:
          path: build/baseline.json
          key: baseline-${{ matrix.vendor }}-${{ github.run_id }}
          restore-keys: baseline-${{ matrix.vendor }}-

      - name: Say that there is no baseline
        if: ${{ !inputs.accept && hashFiles('build/baseline.json') == '' }}
        env:
          VENDOR: ${{ matrix.vendor }}
        run: |
          message="There is no baseline for $VENDOR, so nothing was compared. Either none was ever"
          message+=" accepted, or the Actions cache dropped it. Run this workflow by hand with accept."
          echo "**$message**" >>"$GITHUB_STEP_SUMMARY"
          echo "::error title=No baseline::$message"
          exit 1

      - name: Compare
        continue-on-error: ${{ inputs.accept == true }}
        if: hashFiles('build/baseline.json') != ''
        run: opforge bench compare build/baseline.json build/bench/new.json --markdown >>"$GITHUB_STEP_SUMMARY"

      # The baseline moves only on request, so that small slowdowns cannot add up unseen.
      - name: Take this run as the baseline
        id: take
        if: inputs.accept
        run: cp build/bench/new.json build/baseline.json

      - name: Keep the baseline
        if: steps.take.outcome == 'success'
        uses: actions/cache/save@v4
        with:
          path: build/baseline.json
          key: baseline-${{ matrix.vendor }}-${{ github.run_id }}-${{ github.run_attempt }}
