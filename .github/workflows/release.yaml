# Publishes a tag such as v0.2.0. See "Make a release" in CONTRIBUTING.md for the variable and secrets that it needs.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.REGISTRY }}

defaults:
  run:
    shell: bash

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: The tag is the crate's version and the chart's
        run: |
          : "${REGISTRY:?set the variable REGISTRY}"
          grep --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
          grep --line-regexp --fixed-strings "version: ${GITHUB_REF_NAME#v}" charts/sluice/Chart.yaml
          grep --line-regexp --fixed-strings "appVersion: ${GITHUB_REF_NAME#v}" charts/sluice/Chart.yaml

  binary:
    needs: check
    strategy:
      matrix:
        include:
          - {platform: linux-amd64, runner: ubuntu-24.04, target: x86_64-unknown-linux-musl}
          - {platform: linux-arm64, runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
          - {platform: darwin-amd64, runner: macos-15-intel, target: x86_64-apple-darwin}
          - {platform: darwin-arm64, runner: macos-15, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    env:
      PLATFORM: ${{ matrix.platform }}
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install --yes musl-tools
          echo "CC_${TARGET//-/_}=musl-gcc" >> "$GITHUB_ENV"
      - run: |
          rustup toolchain install 1.95 --profile minimal --target "$TARGET"
          cargo +1.95 build --release --locked --target "$TARGET"
          cp "target/$TARGET/release/sluice" .
          ./sluice --version
          tar -czf "sluice-$PLATFORM.tar.gz" sluice LICENSE
      - uses: actions/upload-artifact@v4
        with:
          name: sluice-${{ matrix.platform }}
          path: sluice-*.tar.gz

  image:
    needs: check
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - env:
          ARCH: ${{ matrix.arch }}
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          image=$REGISTRY/sluice:${GITHUB_REF_NAME#v}-$ARCH
          docker build --tag "$image" .
          docker run --rm "$image" --version
          docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
          docker push "$image"

  publish:
    needs: [binary, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          pattern: sluice-*
          path: dist
          merge-multiple: true
      - name: One image for both architectures, and the chart that names it
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          version=${GITHUB_REF_NAME#v}
          docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
          docker buildx imagetools create --tag "$REGISTRY/sluice:$version" "$REGISTRY/sluice:$version"-{amd64,arm64}
          yq --inplace '.image.repository = strenv(REGISTRY) + "/sluice"' charts/sluice/values.yaml
          helm package charts/sluice
          helm registry login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
          helm push "sluice-$version.tgz" "oci://$REGISTRY/charts"
      - name: The archives, their sums and the krew manifest
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          config/release/krew.sh "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$GITHUB_REF_NAME" dist > dist/sluice.yaml
          (cd dist && sha256sum sluice-*.tar.gz > SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes "Read CHANGELOG.md before you upgrade."
