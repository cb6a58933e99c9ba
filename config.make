# shellcheck shell=sh disable=SC2154
# Read by nginx's configure, after it has written its own rules to link and install the module.
#
# Cargo links the whole library, including the ngx_modules table, so every installation method
# produces the same file. LINK is therefore replaced by a copy, and ":" discards the linker
# arguments.

origin_limit_dir=$(cd "$ngx_addon_dir" && pwd)
origin_limit_objs=$(cd "$NGX_OBJS" && pwd)
origin_limit_module=$NGX_OBJS/ngx_http_origin_limit_module.so
origin_limit_cargo_output=$origin_limit_objs/origin_limit/module.so

# Listing the sources keeps `sudo make install` from running cargo again.
cat <<END >>"$NGX_MAKEFILE"

$origin_limit_module: LINK = install -m 644 $origin_limit_cargo_output \$@ && :
$origin_limit_module: $origin_limit_cargo_output

$origin_limit_cargo_output: \$(CORE_DEPS) \$(HTTP_DEPS) $(find "$origin_limit_dir/src" "$origin_limit_dir/Cargo.lock" -type f | tr '\n' ' ')
	cd $origin_limit_dir && CARGO_TARGET_DIR=\$\${CARGO_TARGET_DIR:-$origin_limit_objs/origin_limit} \\
		NGINX_SOURCE_DIR=$PWD ci/build-module.sh $origin_limit_objs \$@

END
