#!/usr/bin/env bash
# Usage: [LOAD=DIRECTIVE] ci/smoke-test.sh NGINX MODULE [COMMAND]
# Checks that NGINX limits requests with MODULE, and that COMMAND can run `derive`. It requires
# only curl. LOAD replaces the load_module line. If NGINX has the stream module built in, or LOAD
# names it, a limit on TCP connections is checked too.
. ci/lib.sh

nginx=$1 module=$(realpath "$2")
temp_directory=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$temp_directory"' EXIT
# When started by root, the workers run as another user and must read this directory.
chmod 755 "$temp_directory"
port=$(find_free_port 18080)
has_stream=
[[ "$("$nginx" -V 2>&1) " != *"--with-stream "* && ${LOAD:-} != *ngx_stream_module* ]] || has_stream=1

# Nothing listens at that socket, so the zone "shared" starts the Redis client and falls back.
{
    echo "${LOAD:-load_module \"$module\";}"
    print_isolated_config "$module" "
        origin_limit_redis main unix://$temp_directory/absent.sock;
        origin_limit_zone \$origin_limit_addr zone=quota:1m  quota=2r/h tier=origin;
        origin_limit_zone \$origin_limit_addr zone=shared:1m quota=2r/h redis=main;
        origin_limit_zone \$proxy_host        zone=gate:1m   rate=1r/h;
        upstream gated { server 127.0.0.1:$port; origin_limit zone=gate burst=1 nodelay; }
        server {
            listen 127.0.0.1:$port;
            location /quota  { origin_limit zone=quota; empty_gif; }
            location /shared { origin_limit zone=shared; empty_gif; }
            location /gate   { proxy_pass http://gated/free; }
            location /tcp    { proxy_pass http://unix:$temp_directory/stream.sock:/free; }
            location /free   { empty_gif; }
        }" | tail -n +2
    [[ ! $has_stream ]] || echo "
        stream {
            origin_limit_zone all zone=tcp:1m quota=2r/h;
            server { listen unix:$temp_directory/stream.sock; origin_limit zone=tcp; proxy_pass 127.0.0.1:$port; }
        }"
} >"$temp_directory/nginx.conf"
# Debian's load_module lines are relative to the prefix.
ln -s "$(dirname "$module")" "$temp_directory/modules"
start_nginx "$nginx" "$temp_directory" || die "$nginx does not start with $module"

statuses=$(curl --disable --silent --noproxy '*' --max-time 30 --output /dev/null --header 'Connection: close' \
    --write-out '%{http_code} ' "http://127.0.0.1:$port/{quota,shared,gate${has_stream:+,tcp}}?[1-3]") || true
[[ $statuses == "200 200 429 200 200 429 200 200 503 ${has_stream:+200 200 502 }" ]] || die "$module returned the unexpected statuses $statuses: $(cat "$temp_directory/error.log")"

kill -QUIT $!
wait $!
! grep -E '\[(alert|emerg)\]' "$temp_directory/error.log" || die "nginx logged the lines above"
[[ ! ${3:-} ]] || check_derive_command "$3"
log_info "$nginx limits requests${has_stream:+ and TCP connections} with $module"
