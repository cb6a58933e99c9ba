#!/usr/bin/env bash
# Usage: [PROFILE=dev] ci/build-module.sh OBJS OUTPUT
# Builds the module for the nginx build directory OBJS, and writes it to OUTPUT.
. ci/lib.sh

target=$(get_rust_target)
# On musl, Rust links statically by default, which rules out a cdylib.
[[ $target != *-musl ]] || export RUSTFLAGS="${RUSTFLAGS:-} -C target-feature=-crt-static"
# .cargo/config.toml has this flag too, but RUSTFLAGS overrides it and pkg-oss does not copy it.
if [[ $target == x86_64-* && (${RUSTFLAGS:-} || ! -f .cargo/config.toml) ]]; then
    export RUSTFLAGS="${RUSTFLAGS:-} -C target-feature=+cmpxchg16b"
fi
# Angie has renamed a field that the crate nginx-sys fills.
if grep -qs src/core/angie.h "$1/Makefile"; then
    export BINDGEN_EXTRA_CLANG_ARGS="${BINDGEN_EXTRA_CLANG_ARGS:-} -Dangie_sign=spare1"
fi

NGINX_BUILD_DIR=$(realpath "$1") cargo rustc --locked --profile "${PROFILE:-release}" --lib --crate-type cdylib --features nginx
# Unlike cp, install creates a new inode, so an nginx that has mapped the old file does not crash.
install -D -m 644 "$(get_cargo_output_directory)/liborigin_limit.so" "$2"
