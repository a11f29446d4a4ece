# For a tag such as v0.2.0: builds the program and the wheel for each system, tries both, and drafts a release.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest Ubuntu has the oldest glibc, which the program then needs.
          - { name: linux-x86_64, system: ubuntu-22.04 }
          - { name: linux-aarch64, system: ubuntu-22.04-arm }
          - { name: macos-aarch64, system: macos-14 }
          - { name: windows-x86_64, system: windows-2022 }
    runs-on: ${{ matrix.system }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build
        run: |
          rustup override set 1.95.0
          python -m pip install "maturin>=1.9,<2"
          maturin build --release --out dist
          cargo install --locked --path crates/flowg-cli --root program
      - name: Try the program and the wheel
        run: |
          program/bin/flowg devices --check --device cpu
          python -m pip install dist/*.whl
          python -c 'import flowg; assert flowg.load("examples/distance.fgt")(x=[[4, 5]])["y"].tolist() == [5]'
      - name: Pack the program
        run: |
          cp README.md LICENSE-APACHE LICENSE-MIT program/bin
          tar -czf dist/flowg-${{ matrix.name }}.tar.gz -C program/bin .
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --draft --verify-tag --notes "See CHANGELOG.md."
