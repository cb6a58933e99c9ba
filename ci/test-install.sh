#!/usr/bin/env bash
# Usage: ci/test-install.sh [CHECK...]
# Tests each installation method outside the checkout. Run it after `make nginx module deb`. The
# check "deb" installs that package on this machine and purges it again.
. ci/lib.sh

project=$PWD
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
# The checks share compiled dependencies.
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR

assert_fails_with() {
    local expected=$1 output
    shift
    ! output=$("$@" 2>&1) || die "$* succeeded, but was expected to fail"
    [[ $output == *"$expected"* ]] || die "the output of $* does not contain \"$expected\": $output"
}

check_module() {
    DESTDIR=$temp_directory/root ci/install.sh
    ci/smoke-test.sh "$(cat build/system/built-for)" "$(find "$temp_directory/root" -name "$MODULE")"
    test -f "$temp_directory/root/usr/local/share/lua/5.1/resty/origin_limit.lua"

    assert_fails_with "no nginx at" ci/system-module.sh /nonexistent "$temp_directory/module"
    assert_fails_with "NGINX_SOURCE=DIR" env NGINX_MIRROR="file://$temp_directory" ci/system-module.sh build/nginx "$temp_directory/module"
    assert_fails_with "is version" env NGINX_SOURCE=/usr/share/nginx/src ci/system-module.sh build/nginx "$temp_directory/module"
    assert_fails_with "does not load" env DESTDIR="$temp_directory/root" ci/install.sh build/nginx
}

check_configure() {
    # The other checks cover the release build.
    local -x PROFILE=dev
    mkdir "$temp_directory/source"
    cp -r build/bundled/{auto,conf,docs,src} "$temp_directory/source"
    (
        cd "$temp_directory/source"
        assert_fails_with --add-dynamic-module sh auto/configure --add-module="$project"
        # Without --with-compat, so that the module must match this build's struct layouts.
        run_quietly sh auto/configure --prefix="$temp_directory/nginx" --add-dynamic-module="$project"
        MAKEFLAGS='' run_quietly make -j"$(nproc)"
        MAKEFLAGS='' run_quietly make install
    )
    ci/smoke-test.sh "$temp_directory/nginx/sbin/nginx" "$temp_directory/nginx/modules/$MODULE"

    # A binary that is not Debian's requires a source download, here from a local mirror.
    local release
    release=nginx-$(get_source_version build/bundled)
    tar -czf "$temp_directory/$release.tar.gz" -C build/bundled --transform "s|^|$release/|" auto src
    NGINX_MIRROR=file://$temp_directory ci/system-module.sh "$temp_directory/nginx/sbin/nginx" "$temp_directory/module"
    ci/smoke-test.sh "$temp_directory/nginx/sbin/nginx" "$temp_directory/module/$MODULE"
}

check_deb() (
    package=libnginx-mod-http-origin-limit
    enabled=/etc/nginx/modules-enabled/50-mod-http-origin-limit.conf
    ! dpkg-query -s $package &>/dev/null || die "$package is installed already, and this check would remove it"
    [[ $(dpkg-deb --field build/deb/*.deb Depends) == *nginx-abi-* ]] || die "the package does not depend on nginx's ABI"
    lintian --fail-on error,warning build/deb/*.deb

    trap 'run_as_root dpkg --purge $package' EXIT
    run_as_root dpkg --install build/deb/*.deb
    LOAD="include $enabled;" ci/smoke-test.sh /usr/sbin/nginx "/usr/lib/nginx/modules/$MODULE"
    check_derive_command /usr/bin/origin-limit
    test -f /usr/share/lua/5.1/resty/origin_limit.lua
    [[ $(dpkg-deb --contents build/deb/*.deb) == *examples/api.conf$'\n'* ]] || die "the package has no examples"

    test -f /usr/share/doc/$package/docs/../nginx-conf/api.conf || die "the manual's links to the examples are broken"

    run_as_root dpkg --remove $package
    [[ ! -L $enabled && ! -e /usr/lib/nginx/modules/$MODULE && ! -e /usr/bin/origin-limit ]] || die "files remain after dpkg --remove"
)

check_cargo() {
    (cd "$temp_directory" && cargo install --locked --git "file://$project" --root from-git origin-limit)
    check_derive_command "$temp_directory/from-git/bin/origin-limit"

    rm -f "$CARGO_TARGET_DIR"/package/origin-limit-*.crate
    cargo package --locked --allow-dirty --no-verify --package origin-limit
    tar -xf "$CARGO_TARGET_DIR"/package/origin-limit-*.crate -C "$temp_directory"
    (cd "$temp_directory" && cargo install --locked --path origin-limit-* --root from-crate)
    check_derive_command "$temp_directory/from-crate/bin/origin-limit"
}

(($#)) || set -- module configure deb cargo
for check; do
    log_info "Checking: $check"
    "check_$check"
done
log_info "Installation checks passed: $*"
