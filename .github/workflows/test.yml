name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-26.04
    # Debian 12 is what the tests are known to pass on. --init reaps the servers that they kill.
    container:
      image: rust:1.100-bookworm
      options: --init
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-nginx, test-install, test-upgrade]
    steps:
      - uses: actions/checkout@v7
        with:
          # test-upgrade builds the last release from the history.
          fetch-depth: 0
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - run: git config --global --add safe.directory '*'
      - run: make ${{ matrix.target }}

  # Runs the system tests on the servers that `make test` cannot install (ci/external-tests.txt).
  source:
    name: system tests on ${{ matrix.release }}
    runs-on: ubuntu-26.04
    container:
      image: rust:1.100-bookworm
      options: --init
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - {release: nginx-1.30.9, binary: sbin/nginx, capabilities: ""}
          - {release: nginx-1.31.11, binary: sbin/nginx, capabilities: early_body_read predicate_locations}
          - {release: openresty-1.31.9.1, binary: nginx/sbin/nginx, capabilities: lua stream_lua}
    steps:
      - uses: actions/checkout@v7
      - name: Build the server
        shell: bash
        run: |
          ci/setup.sh build
          cd "$(ci/download-source.sh ${{ matrix.release }} build/source)"
          ./configure --prefix=/opt/server --with-compat --with-threads \
            --with-http_{auth_request,gunzip,realip,slice,ssl,stub_status,v2,v3}_module \
            --with-stream --with-stream_{realip,ssl,ssl_preread}_module
          make -j"$(nproc)"
          make install
      - run: >-
          make test-system NGINX=/opt/server/${{ matrix.binary }} NGINX_SOURCE=build/source/${{ matrix.release }}
          CAPABILITIES="gunzip http3 proxy_trailers redis7 slice stream stream_server_name upstream_resolve ${{ matrix.capabilities }}"

  image:
    name: image on ${{ matrix.base }}
    runs-on: ubuntu-26.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        base: ["nginx:stable", "nginx:mainline-alpine", "openresty/openresty:bookworm"]
    steps:
      - uses: actions/checkout@v7
      - run: docker build --build-arg "BASE=${{ matrix.base }}" .
