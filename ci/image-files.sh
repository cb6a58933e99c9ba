#!/usr/bin/env bash
# Usage: ci/image-files.sh OUTPUT_DIRECTORY
# Inside an image of nginx or OpenResty, builds the files that the Dockerfile adds, in OUTPUT_DIRECTORY.
. ci/lib.sh

output_directory=$1
nginx=$(command -v nginx) || die "this image has no nginx on PATH"
ci/system-module.sh "$nginx" build/system
DESTDIR=$output_directory ci/install.sh
build_command "$output_directory/usr/local/bin/origin-limit"
module=$(find "$output_directory" -name "$MODULE")
ci/smoke-test.sh "$nginx" "$module" "$output_directory/usr/local/bin/origin-limit"

config=$(get_configured_path "$nginx" conf-path conf/nginx.conf)
mkdir -p "$output_directory$(dirname "$config")"
echo "load_module ${module#"$output_directory"};" | cat - "$config" >"$output_directory$config"

# Rust unwinds through libgcc, which the smallest Alpine images lack.
if [[ $(get_rust_target) == *-musl ]]; then
    install -D /usr/lib/libgcc_s.so.1 "$output_directory/usr/lib/libgcc_s.so.1"
fi
