#!/usr/bin/env bash
# Usage: [PORT=N] [API_PORT=N] ci/demo.sh NGINX MODULE [--serve]
# Runs nginx-conf/api.conf on loopback and demonstrates both tiers. With --serve it only serves.
. ci/lib.sh

port=${PORT:-$(find_free_port 8080)}
api_port=${API_PORT:-$(find_free_port $((port + 1)))}
url=http://127.0.0.1:$port
api_url=http://127.0.0.1:$api_port
temp_directory=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$temp_directory"' EXIT
# When started by root, the workers run as another user and must read this directory.
chmod 755 "$temp_directory"

# "t" skips the remaining substitutions for a line, because $port may be 8081.
sed -e "s|127.0.0.1:8080|127.0.0.1:$port|;t" -e "s|127.0.0.1:8081|127.0.0.1:$api_port|;t" \
    -e "s|127.0.0.1:9000|unix:$temp_directory/backend.sock|" nginx-conf/api.conf >"$temp_directory/api.conf"
# A model's answer of 5000 tokens, as OpenAI streams it.
printf 'data: {"choices":[{"delta":{"content":" tok"}}]}\n\n%.0s' {1..5000} >"$temp_directory/stream"
print_isolated_config "$2" "
    include api.conf;
    origin_limit_price large input=3 output=15;
    origin_limit_zone \$http_x_api_key zone=budget:1m quota=30000 period=month tier=origin;
    server {
        listen unix:$temp_directory/model.sock;
        origin_limit zone=budget meter=price cutoff;
        location / { proxy_pass http://unix:$temp_directory/backend.sock; }
    }
    server {
        listen unix:$temp_directory/backend.sock;
        default_type application/json;
        location / { return 200 '{\"hello\":\"world\"}'; }
        location = /v1/chat/completions { error_page 405 =200 /stream; return 405; }
        location = /stream { root $temp_directory; }
    }" >"$temp_directory/nginx.conf"
start_nginx "$1" "$temp_directory" || die "nginx did not start; to use other ports, set PORT and API_PORT"

format_api_body() {
    printf '{"action":"%s","zone":"api","key":"%s"}' "$1" "$2"
}

if [[ ${3:-} == --serve ]]; then
    log_info "Serving nginx-conf/api.conf, with logs in $temp_directory. Ctrl-C stops it. Try:"
    echo "    curl -i -H 'X-Api-Key: alice' $url/v1/"
    for action in lookup reset; do
        echo "    curl -H 'Content-Type: application/json' -d '$(format_api_body $action alice)' $api_url/status"
    done
    echo "The status page is at $api_url/status, and the metrics are at $api_url/metrics."
    wait $!
    exit
fi

run_curl() {
    curl --disable --silent --show-error --noproxy '*' --max-time 30 "$@"
}

# Sends $2 requests with the key $1, and prints the count of each status code.
send_burst() {
    run_curl --parallel --header "X-Api-Key: $1" --output /dev/null --write-out '%{http_code}\n' "$url/v1/?[1-$2]" |
        sort | uniq -c | awk '{ printf "    %d x %s\n", $1, $2 }'
}

# Prints one response for the key $1, which must have the status $2 and come from the tier $3.
show_response() {
    local response
    response=$(run_curl --include --header "X-Api-Key: $1" "$url/v1/" | tr -d '\r')
    grep -E '^(HTTP/|X-RateLimit|Retry-After|\{)' <<<"$response" | sed 's/^/    /'
    [[ $response == "HTTP/1.1 $2"*"X-RateLimit-Tier: $3"* ]] || die "expected $2 from the $3 tier"
    echo
}

echo "nginx-conf/api.conf at $url: 100 requests a minute per key, 4000 per address."
echo
echo "1. alice calls the API, and the headers show her quota."
show_response alice 200 origin
echo "2. She uses her remaining 99 permits in one burst. Request 101 is refused."
send_burst alice 99
show_response alice 429 origin
echo "3. bob, at the same address, has a quota of his own."
show_response bob 200 origin
echo "4. An operator looks alice up and resets her quota, at $api_url/status."
for action in lookup reset; do
    echo "    $(run_curl --fail --header 'Content-Type: application/json' --data "$(format_api_body $action alice)" "$api_url/status")"
done
show_response alice 200 origin
echo "5. mallory sends 4200 requests. The origin tier refuses first, then the edge tier, with no quota headers."
send_burst mallory 4200
show_response mallory 429 edge
echo "6. carol has 0.03 a month for a model at 15 per million output tokens, and starts a stream of 5000."
send_chat() {
    run_curl --unix-socket "$temp_directory/model.sock" --header "X-Api-Key: carol" "$@" \
        --data '{"model":"large","stream":true,"messages":[{"content":"Hello"}]}' http://localhost/v1/chat/completions
}
stream=$(send_chat)
printf '    %d tokens, then\n    %s\n' "$(grep -c '" tok"' <<<"$stream")" "${stream##*$'\n'}"
[[ $stream == *'"code":"over_limit"'* ]] || die "expected a cutoff"
echo "   Her next request tells the SDK not to retry."
send_chat --include | tr -d '\r' | grep -E '^(HTTP/|x-should-retry|\{)' | sed 's/^/    /'
