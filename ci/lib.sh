# shellcheck shell=bash
# Shared by the scripts in this directory, which run from the project root.
set -euo pipefail

export MODULE=ngx_http_origin_limit_module.so
# NGINX is a binary's path for make, but nginx parses it as a list of inherited socket descriptors.
unset NGINX

log_info() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

run_as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Runs the command "$@", and prints its output only if it fails.
run_quietly() {
    local output
    output=$("$@" 2>&1) || {
        printf '%s\n' "$output" >&2
        return 1
    }
}

# Prints the lowest TCP port, starting at $1, that has no listening socket.
find_free_port() {
    local port=$1
    while grep -qsE "^ *[0-9]+: [0-9A-F]+:$(printf %04X "$port") [0:]+ 0A" /proc/net/tcp{,6}; do
        ((port += 1))
    done
    echo "$port"
}

# Prints the version of the nginx source tree $1.
get_source_version() {
    sed -n 's/^#define NGINX_VERSION *"\([0-9]*\.[0-9]*\.[0-9]*\).*/\1/p' "$1/src/core/nginx.h"
}

# Prints the nginx version of the binary $1, which may be a fork such as OpenResty.
get_binary_version() {
    "$1" -V 2>&1 | sed -n 's|^nginx version: [^/]*/\([0-9]*\.[0-9]*\.[0-9]*\).*|\1|p'
}

get_project_version() {
    sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml
}

require_cargo() {
    command -v cargo >/dev/null || die "cargo is not on PATH: install Rust 1.100 or later, for example with rustup"
}

# Prints Cargo's target triple, such as x86_64-unknown-linux-gnu.
get_rust_target() {
    echo "${CARGO_BUILD_TARGET:-$(rustc --print host-tuple)}"
}

# Prints Cargo's output directory for $PROFILE.
get_cargo_output_directory() {
    local profile=${PROFILE:-release}
    echo "${CARGO_TARGET_DIR:-target}/${CARGO_BUILD_TARGET:+$CARGO_BUILD_TARGET/}${profile/dev/debug}"
}

# Builds the origin-limit command as the file $1.
build_command() {
    cargo build --locked --profile "${PROFILE:-release}" --bin origin-limit
    install -D "$(get_cargo_output_directory)/origin-limit" "$1"
}

# Copies the project, without build output, to the new directory $1, which may be inside build/.
copy_project() {
    mkdir -p "$1"
    tar -c --exclude=./{.git,build,node_modules,target} . | tar -x -C "$1"
}

# Prints the value of the configure option $2 of the nginx binary $1, or the default $3.
get_configure_option() {
    local value
    value=$("$1" -V 2>&1 | sed -n "s/^configure arguments:.* --$2=\([^ ]*\).*/\1/p")
    echo "${value:-$3}"
}

# Like get_configure_option, but resolves a relative path against nginx's prefix.
get_configured_path() {
    local path
    path=$(get_configure_option "$@")
    [[ $path == /* ]] || path=$(get_configure_option "$1" prefix /usr/local/nginx)/$path
    echo "$path"
}

# Prints an nginx.conf that writes only below its prefix. It loads the module $1, and has the
# directives $2 in its http block.
print_isolated_config() {
    cat <<END
load_module "$(realpath "$1")";
pid nginx.pid;
error_log error.log;
events {}
http {
    access_log access.log;
    client_body_temp_path body_temp;
    proxy_temp_path proxy_temp;
    fastcgi_temp_path fastcgi_temp;
    scgi_temp_path scgi_temp;
    uwsgi_temp_path uwsgi_temp;
    $2
}
END
}

# Succeeds if the nginx binary $1 loads the module $2 and accepts its directives.
check_module_loads() {
    local temp_directory status=0
    temp_directory=$(mktemp -d)
    # shellcheck disable=SC2016
    print_isolated_config "$2" 'origin_limit_zone $uri zone=proof:1m quota=1r/s; origin_limit zone=proof;' >"$temp_directory/nginx.conf"
    "$1" -q -t -p "$temp_directory" -c nginx.conf -e stderr || status=$?
    rm -rf "$temp_directory"
    return "$status"
}

# Checks that the origin-limit binary $1 derives keys_per_ip=1 from a one-line log.
check_derive_command() {
    local line='127.0.0.1 - alice [01/Jan/2030:00:00:00 +0000] "GET / HTTP/1.1" 200 1 "-" "-"'
    [[ $("$1" derive - --limit 100r/m <<<"$line") == *keys_per_ip=1* ]] || die "$1 derive did not print keys_per_ip=1"
}

# Starts the nginx $1 as a background job, with the nginx.conf in the directory $2, and waits for its pid file.
start_nginx() {
    "$1" -p "$2" -c nginx.conf -e stderr -g 'daemon off; worker_processes 2;' &
    until [[ -s $2/nginx.pid ]]; do
        kill -0 $! 2>/dev/null || return 1
        sleep 0.05
    done
}
