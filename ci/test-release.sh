#!/usr/bin/env bash
# Usage: ci/test-release.sh NGINX ARCHIVE
# Checks an archive of ci/release.sh against its checksum, and smoke-tests it. It requires no compiler.
. ci/lib.sh

(cd "$(dirname "$2")" && sha256sum -c "$(basename "$2").sha256")
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
tar -xzf "$2" -C "$temp_directory" --strip-components=1
ci/smoke-test.sh "$1" "$temp_directory/$MODULE" "$temp_directory/origin-limit"
