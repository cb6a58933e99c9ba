#!/usr/bin/env bash
# Usage: [NGINX_MIRROR=URL] ci/download-source.sh RELEASE OUTPUT_DIRECTORY
# Unpacks a release, such as nginx-1.30.4 or openresty-1.29.2.3, into OUTPUT_DIRECTORY and prints its path.
. ci/lib.sh

release=$1 output_directory=$2
case $release in
nginx-[0-9]*) base_url=https://nginx.org/download ;;
openresty-[0-9]*) base_url=https://openresty.org/download ;;
*) die "cannot download \"$release\": RELEASE must be nginx-VERSION or openresty-VERSION" ;;
esac

if [[ ! -d $output_directory/$release ]]; then
    ci/setup.sh fetch >&2
    url=${NGINX_MIRROR:-$base_url}/$release.tar.gz
    log_info "Downloading $url"
    # Unpack in a temporary directory, so that an interrupted download leaves no partial source
    # tree.
    rm -rf "$output_directory/partial"
    mkdir -p "$output_directory/partial"
    curl --fail --silent --show-error --location --proto-redir =https --retry 3 \
        --output "$output_directory/partial/source.tar.gz" "$url"
    tar -xzf "$output_directory/partial/source.tar.gz" -C "$output_directory/partial"
    mv "$output_directory/partial/$release" "$output_directory"
    rm -rf "$output_directory/partial"
fi
echo "$output_directory/$release"
