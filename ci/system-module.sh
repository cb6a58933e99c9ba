#!/usr/bin/env bash
# Usage: [NGINX_SOURCE=DIR] [PROFILE=dev] ci/system-module.sh NGINX OUTPUT_DIRECTORY
# Builds the module in OUTPUT_DIRECTORY for the installed binary NGINX, and checks that it loads.
. ci/lib.sh

nginx=$(command -v "$1") || die "there is no nginx at \"$1\": set NGINX, as in make module NGINX=/usr/sbin/nginx"
output_directory=$2
require_cargo
version_output=$("$nginx" -V 2>&1) || die "$nginx -V fails: $version_output"
version=$(get_binary_version "$nginx")
[[ $version ]] || die "$nginx is not nginx: its -V output contains no version"
hint="unpack the source of nginx $version and add NGINX_SOURCE=DIR"

if [[ ${NGINX_SOURCE:-} ]]; then
    source=$NGINX_SOURCE
elif [[ $version_output == *--prefix=/usr/share/nginx* && $(dpkg-query -S "$(realpath "$nginx")" 2>&1) == nginx* ]]; then
    # Debian and Ubuntu patch nginx, and ship the result in nginx-dev.
    ci/setup.sh system
    source=/usr/share/nginx/src
else
    release=$(sed -n '1s|^[A-Za-z]* version: \([^/]*\)/\([0-9.]*\).*|\1-\2|p' <<<"$version_output")
    source=$(ci/download-source.sh "$release" "$output_directory/source") || die "there is no source for $nginx: $hint"
fi
# OpenResty's tarball keeps its patched nginx one level down.
[[ -d $source/bundle/nginx-$version ]] && source=$source/bundle/nginx-$version
[[ -f $source/src/core/nginx.h ]] || die "$source does not contain src/core/nginx.h: $hint"
[[ $(get_source_version "$source") == "$version" ]] ||
    die "$nginx is version $version, but $source is $(get_source_version "$source"): $hint"

# Pass only the options that affect nginx's struct layouts. The others refer to paths on the
# original build machine, or to modules that require additional libraries.
options=()
while IFS= read -r option; do
    case $option in
    *=dynamic | *geoip* | *image_filter* | *perl* | *xslt* | *perftools* | *pcre-jit) ;;
    --with-cc-opt=*) options+=("--with-cc-opt=$(grep -oE -- '(^|[ =])-[DI][^ ]+' <<<"$option" | cut -c2- | xargs || true)") ;;
    *=*) ;;
    --with-* | --without-*) options+=("$option") ;;
    esac
done < <(sed -n 's/^configure arguments://p' <<<"$version_output" | xargs -r printf '%s\n')

build_directory=$output_directory/nginx
input_checksum=$(cat "$0" "$source"/src/{core,event,http}/*.h - <<<"$version_output" | cksum)
if [[ $(cat "$build_directory/stamp" 2>/dev/null) != "$input_checksum" ]]; then
    log_info "Configuring $source with the options of $nginx"
    rm -rf "$build_directory"
    mkdir -p "$build_directory"
    cp -r "$source"/{auto,src} "$build_directory"
    cp "$source/configure" "$build_directory" 2>/dev/null || cp "$source/auto/configure" "$build_directory"
    (cd "$build_directory" && run_quietly sh configure "${options[@]}") || die "nginx's configure failed, for the reason above"
    echo "$input_checksum" >"$build_directory/stamp"
fi

rm -f "$output_directory/$MODULE"
ci/build-module.sh "$build_directory/objs" "$build_directory/$MODULE"
check_module_loads "$nginx" "$build_directory/$MODULE" ||
    die "$nginx does not load the module: add --add-dynamic-module=$PWD to nginx's own build instead"
mv "$build_directory/$MODULE" "$output_directory"
realpath "$nginx" >"$output_directory/built-for"
log_info "$output_directory/$MODULE loads into $nginx"
