#!/usr/bin/env bash
# Usage: ci/release.sh NGINX_VERSION OUTPUT_DIRECTORY
# Builds the module for nginx.org's release NGINX_VERSION, with the host's libc and architecture.
# After a smoke test it writes an archive and its checksum to OUTPUT_DIRECTORY.
. ci/lib.sh

version=$1 output_directory=$2
require_cargo
target=$(get_rust_target)
libc=${target##*-}
name=origin_limit-$(get_project_version)-nginx-$version-${target%%-*}-${libc/gnu/glibc}
work_directory=build/release/$name

source=$(ci/download-source.sh "nginx-$version" "$work_directory")
log_info "Building nginx $version to test the module with"
(
    cd "$source"
    # With --with-compat, the module loads into every build of this version that has that option.
    run_quietly ./configure --with-compat --with-file-aio --with-threads --with-http_{realip,ssl,v2,v3}_module
    MAKEFLAGS='' run_quietly make -j"$(nproc)" -f objs/Makefile binary
)

staging_directory=$work_directory/$name
rm -rf "$staging_directory"
ci/build-module.sh "$source/objs" "$staging_directory/$MODULE"
build_command "$staging_directory/origin-limit"
cp -r lua nginx-conf LICENSE "$staging_directory"
ci/smoke-test.sh "$source/objs/nginx" "$staging_directory/$MODULE" "$staging_directory/origin-limit"

mkdir -p "$output_directory"
tar -czf "$output_directory/$name.tar.gz" -C "$work_directory" "$name"
(cd "$output_directory" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
log_info "Wrote $output_directory/$name.tar.gz"
