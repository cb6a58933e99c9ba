#!/usr/bin/env bash
# Usage: ci/check-skipped.sh LIST LIST
# Each LIST is the output of libtest's `--list --ignored` in one configuration of `make test`.
# Fails if a test is in both and matches no prefix in ci/external-tests.txt.
. ci/lib.sh

mapfile -t prefixes < <(awk '/^[a-z]/ { print $1 }' ci/external-tests.txt)
status=0
while read -r test; do
    for prefix in "${prefixes[@]}"; do
        if [[ $test == "$prefix"* ]]; then
            log_info "SKIPPED in both configurations (see ci/external-tests.txt): $test"
            continue 2
        fi
    done
    echo "error: $test runs in no configuration of make test" >&2
    status=1
done < <(grep -Fxf "$1" "$2" | sed -n 's/: test$//p')
exit $status
