name: release

# A tag makes a release. After a new nginx, run it by hand on that tag to add modules for it.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    name: ${{ matrix.channel }} ${{ matrix.libc.name }} ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        channel: [stable, mainline]
        runner: [ubuntu-26.04, ubuntu-26.04-arm]
        # An old glibc, so that the module also loads on newer ones.
        libc:
          - {name: glibc, builder: "almalinux:9", suffix: ""}
          - {name: musl, builder: "alpine:3.25", suffix: -alpine}
    env:
      BUILDER: ${{ matrix.libc.builder }}
      IMAGE: nginx:${{ matrix.channel }}${{ matrix.libc.suffix }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Build for the version in the official image
        run: |
          version=$(docker run --rm "$IMAGE" printenv NGINX_VERSION)
          docker run --rm --volume "$PWD:/src" --workdir /src "$BUILDER" \
            sh -c "ci/bootstrap.sh && ci/release.sh $version build/dist"
      - name: Try the archive in the official image
        run: |
          docker run --rm --volume "$PWD:/src:ro" --workdir /src "$IMAGE" \
            sh -c 'command -v bash || apk add bash libgcc; ci/test-release.sh nginx build/dist/*.tar.gz'
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.channel }}-${{ matrix.libc.name }}-${{ matrix.runner }}
          path: build/dist
          if-no-files-found: error

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-26.04
    permissions:
      contents: write
    env:
      GH_REPO: ${{ github.repository }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      # A file that is attached already stays, so that its checksum never changes.
      - name: Attach the new archives and their checksums
        run: |
          sha256sum -c ./*.sha256
          gh release view "$GITHUB_REF_NAME" >/dev/null ||
            gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See CHANGELOG.md and docs/installing.md."
          attached=$(gh release view "$GITHUB_REF_NAME" --json assets --jq '.assets[].name')
          for archive in *.tar.gz; do
            grep -qxF "$archive" <<<"$attached" || gh release upload "$GITHUB_REF_NAME" "$archive" "$archive.sha256"
          done
