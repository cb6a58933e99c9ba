#!/usr/bin/env bash
# Usage: [NGINX_SOURCE=DIR] ci/rpm.sh NGINX [OPTION...]
# Builds the RPM for an installed nginx binary in build/rpm. The options are for rpmbuild.
. ci/lib.sh

nginx=$(command -v "$1") || die "there is no nginx at \"$1\": set NGINX, as in make rpm NGINX=/usr/sbin/nginx"
require_cargo
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR
[[ ! ${NGINX_SOURCE:-} ]] || NGINX_SOURCE=$(realpath "$NGINX_SOURCE")
rpm_directory=$PWD/build/rpm
release=origin_limit-$(get_project_version)

rm -rf "$rpm_directory"
copy_project "$rpm_directory/SOURCES/$release"
tar -czf "$rpm_directory/SOURCES/$release.tar.gz" -C "$rpm_directory/SOURCES" --remove-files "$release"
MAKEFLAGS='' rpmbuild -bb "${@:2}" packaging/nginx-mod-origin-limit.spec \
    --define "_topdir $rpm_directory" \
    --define "module_version $(get_project_version)" \
    --define "nginx_binary $(realpath "$nginx")" \
    --define "nginx_version $(get_binary_version "$nginx")" \
    --define "nginx_modules $(get_configured_path "$nginx" modules-path modules)"
log_info "Install it with: sudo dnf install $(echo "$rpm_directory"/RPMS/*/*.rpm)"
