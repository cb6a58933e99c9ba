#!/usr/bin/env bash
# Builds the Debian package in build/deb, from a copy, because dpkg writes to the source's parent directory.
. ci/lib.sh

require_cargo
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR
version=$(get_project_version)

rm -rf build/deb
copy_project build/deb/source
cd build/deb/source

cat >debian/changelog <<END
libnginx-mod-http-origin-limit ($version) unstable; urgency=medium

  * origin_limit $version, built for nginx $(get_source_version /usr/share/nginx/src).

 -- $(sed -n 's/^Maintainer: //p' debian/control)  $(date -R)
END
DEB_BUILD_OPTIONS=noautodbgsym MAKEFLAGS='' dpkg-buildpackage --build=binary --no-sign
log_info "Install it with: sudo apt-get install $(realpath ../*.deb)"
