#!/usr/bin/env bash
# Usage: ci/setup.sh GROUP...
# Installs the missing packages of each GROUP in ci/packages.txt.
. ci/lib.sh

if [[ " $* " == *" lint "* ]] && ! { cargo fmt --version && cargo clippy --version; } &>/dev/null; then
    log_info "Installing with rustup: rustfmt clippy"
    rustup component add rustfmt clippy
fi

if [[ " $* " == *" lint "* ]] && ! command -v npm >/dev/null; then
    die "npm is not on PATH: make lint requires Node.js 26 or later"
fi

if command -v apt-get >/dev/null; then
    group_prefix=
    is_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1") == installed* ]]; }
    install_packages() {
        run_as_root apt-get update -qq
        run_as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
    }
elif command -v apk >/dev/null; then
    group_prefix=apk:
    is_installed() { apk info --installed "$1"; }
    install_packages() { run_as_root apk add --no-cache "$@"; }
elif command -v dnf >/dev/null; then
    group_prefix=dnf:
    is_installed() { rpm --query --whatprovides "$1"; }
    install_packages() { run_as_root dnf install --assumeyes --setopt=install_weak_deps=False "$@"; }
else
    log_info "None of apt-get, apk and dnf is on PATH. Install the equivalents of \"$*\" in ci/packages.txt yourself."
    exit
fi

missing_packages=()
for group; do
    packages=$(sed -n "s/^$group_prefix$group  *//p" ci/packages.txt)
    [[ $packages ]] || log_info "ci/packages.txt lists \"$group\" only for Debian. Install the equivalents yourself."
    for package in $packages; do
        is_installed "$package" &>/dev/null || missing_packages+=("$package")
    done
done
((${#missing_packages[@]})) || exit 0

log_info "Installing the packages ${missing_packages[*]}"
install_packages "${missing_packages[@]}"

# apt starts these services, some on all interfaces. The tests start their own instances on
# loopback.
for server in nginx redis-server nutcracker haproxy prometheus fail2ban; do
    if [[ -d /run/systemd/system && " ${missing_packages[*]} " == *" $server "* ]]; then
        log_info "Stopping and disabling the $server service that came with its package"
        run_as_root systemctl disable --quiet --now "$server"
    fi
done
