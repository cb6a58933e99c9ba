#!/bin/sh
# Usage: ci/bootstrap.sh
# Installs all build dependencies, and Rust if it is older than rust-version in Cargo.toml. Run it as
# root in a container or on a build machine. It is POSIX sh because Alpine has no bash by default.
set -eu

command -v bash >/dev/null || apk add --no-cache bash
ci/setup.sh build fetch

# Minor versions are compared as integers, because "100" sorts before "99" as a string.
required_minor=$(sed -n 's/^rust-version = "1\.\([0-9]*\).*/\1/p' Cargo.toml)
installed_minor=$(cargo --version 2>/dev/null | sed -n 's/^cargo 1\.\([0-9]*\).*/\1/p')
if [ "${installed_minor:-0}" -lt "$required_minor" ]; then
    echo "==> Installing Rust with rustup, since 1.$required_minor or later is required" >&2
    installer=$(mktemp)
    curl --fail --silent --show-error --proto =https --output "$installer" https://sh.rustup.rs
    sh "$installer" -y --profile minimal --no-modify-path
    rm "$installer"
    # Later Dockerfile steps and package builders use the system PATH, without ~/.cargo/bin.
    ln -sf "${CARGO_HOME:-$HOME/.cargo}"/bin/* /usr/local/bin/
fi
