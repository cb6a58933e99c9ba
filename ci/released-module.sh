#!/usr/bin/env bash
# Usage: ci/released-module.sh OBJS OUTPUT
# Builds the module of the last release from the repository's history, as ci/build-module.sh does.
. ci/lib.sh

release=7b7fc17
objs=$(realpath "$1")
output=$(realpath -m "$2")
source=build/released/$release
[ -e "$output" ] && exit
mkdir -p "$source"
git archive "$release" | tar -x -C "$source"
cd "$source" || exit
PROFILE=dev CARGO_TARGET_DIR=target ci/build-module.sh "$objs" "$output"
