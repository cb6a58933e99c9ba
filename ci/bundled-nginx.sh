#!/usr/bin/env bash
# Builds build/nginx in build/bundled, from the nginx-src crate that ci/nginx-source pins.
# Does nothing unless that crate or this script has changed.
. ci/lib.sh

require_cargo
build_directory=build/bundled
input_checksum=$(grep -A3 '^name = "nginx-src"' ci/nginx-source/Cargo.lock | cat - "$0" | cksum)
[[ -x build/nginx && $(cat $build_directory/stamp 2>/dev/null) == "$input_checksum" ]] && exit

manifest=$(cargo metadata --locked --format-version 1 --manifest-path ci/nginx-source/Cargo.toml \
    --filter-platform "$(rustc --print host-tuple)" |
    grep -o '[^"]*/nginx-src[^"/]*/Cargo.toml"')
rm -rf $build_directory
mkdir -p build
cp -r "$(dirname "$manifest")/nginx" $build_directory

log_info "Building nginx $(get_source_version $build_directory) as build/nginx"
(
    cd $build_directory
    run_quietly sh auto/configure --with-compat --with-threads --with-cc-opt=-O2 \
        --with-http_{auth_request,gunzip,realip,slice,ssl,stub_status,v2,v3}_module \
        --with-stream --with-stream_{realip,ssl,ssl_preread}_module
    MAKEFLAGS='' run_quietly make -j"$(nproc)" -f objs/Makefile binary
)
install $build_directory/objs/nginx build/nginx
echo "$input_checksum" >$build_directory/stamp
