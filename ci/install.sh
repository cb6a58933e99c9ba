#!/usr/bin/env bash
# Usage: [DESTDIR=DIR] [LUA_DIR=DIR] ci/install.sh [NGINX]
# Installs the output of `make module`. It compiles nothing, so it can run under sudo.
. ci/lib.sh

module_path=build/system/$MODULE
[[ -f $module_path ]] || die "$module_path is missing: run make module first"
nginx=${1:-$(cat build/system/built-for)}
check_module_loads "$nginx" "$module_path" || die "$nginx does not load $module_path: run make module NGINX=$nginx"

modules_directory=$(get_configured_path "$nginx" modules-path modules)

install -v -D -m 644 -t "${DESTDIR:-}$modules_directory" "$module_path"
install -v -D -m 644 -t "${DESTDIR:-}${LUA_DIR:-/usr/local/share/lua/5.1}/resty" lua/resty/*.lua
log_info "Put this at the top of nginx.conf: load_module $modules_directory/$MODULE;"
