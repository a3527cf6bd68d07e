name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    # The checks are written for Debian 12, where they install Chromium and qemu themselves.
    container: rust:1.95-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - name: Install Python and the linters
        run: |
          apt-get update -qq
          apt-get install --yes -qq python3-dev python3-venv
          rustup component add clippy rustfmt
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: cargo xtask ci
      - run: cargo package --workspace --locked

  apple-silicon:
    runs-on: macos-26
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install CMake and the Metal toolchain
        run: |
          cmake --version || brew install cmake
          xcrun metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: cargo xtask ci test
      - name: Run the archive on the GPU, away from the Metal library that the build left
        run: |
          archive=$(cargo xtask dist)
          rm -r target/metal
          tar -xzf "$archive" -C "$RUNNER_TEMP" --strip-components=1
          "$RUNNER_TEMP/russet" bench tests/fixtures/tiny --backend mlx
