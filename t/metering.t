use Test::Nginx::Socket 'no_plan';

no_long_string();
no_root_location();
run_tests();

__DATA__

=== TEST 1: settle= gives a reservation back, or charges past the limit
--- http_config
    origin_limit_zone all zone=z:1m quota=10r/h tier=origin;
--- config
    location / { origin_limit zone=z cost=4 settle=$arg_final; empty_gif; }
--- request eval
[map "GET /?final=$_", 0, "", 50, 0]
--- error_code eval
[200, 200, 200, 429]
--- response_headers eval
[map "X-RateLimit-Remaining: $_", 6, 6, 2, 0]



=== TEST 2: period= admits exactly its quota, and origin_limit_usage shows it for free
--- http_config
    origin_limit_zone all zone=z:1m quota=2 period=month timezone=Asia/Tokyo anchor=$arg_day tier=origin;
--- config
    location /api   { origin_limit zone=z; return 200 "ok"; }
    location /usage { origin_limit_usage zone=z; }
--- request eval
[map "GET /$_?day=31", qw(api usage api api)]
--- error_code eval
[200, 200, 200, 429]
--- response_body_like eval
[qr/ok/, qr/^\{"z":\{"limit":2,"remaining":1,"reset":\d+,"used":1\}\}$/, qr/ok/, qr/rate_limited/]



=== TEST 3: dry_run on one limit leaves the others enforced
--- http_config
    origin_limit_zone all zone=trial:1m quota=1r/h;
    origin_limit_zone all zone=z:1m quota=2r/h;
--- config
    location / { origin_limit zone=trial dry_run; origin_limit zone=z; empty_gif; }
--- request eval
[("GET /") x 3]
--- error_code eval
[200, 200, 429]



=== TEST 4: rate= and burst= take each key's plan
--- http_config
    origin_limit_zone $arg_burst zone=z:1m rate=$arg_rate default=1000r/s;
--- config
    location / { origin_limit zone=z burst=$arg_burst nodelay; empty_gif; }
--- request eval
[map "GET /?rate=1r/h&burst=$_", 0, 0, 1, 1, 1]
--- error_code eval
[200, 429, 200, 200, 429]



=== TEST 5: concurrency= takes each key's plan
--- http_config
    origin_limit_zone all zone=z:1m concurrency=$arg_plan default=1;
--- config
    origin_limit zone=z;
    location /outer { proxy_pass http://127.0.0.1:$server_port/inner$is_args$args; }
    location /inner { empty_gif; }
--- request eval
["GET /outer", "GET /outer?plan=2"]
--- error_code eval
[429, 200]



=== TEST 6: overage= admits more than the plan
--- http_config
    origin_limit_zone all zone=z:1m quota=10 period=month overage=20% tier=origin;
--- config
    location / {
        origin_limit zone=z cost=6;
        add_header X-Charged $origin_limit_charged_z always;
        empty_gif;
    }
--- request eval
[("GET /") x 3]
--- error_code eval
[200, 200, 429]
--- response_headers eval
[map "X-RateLimit-Limit: 10\nX-Charged: $_", 6, 6, 0]



=== TEST 7: notify= logs the threshold
--- http_config
    origin_limit_zone all zone=z:1m quota=10 period=month notify=100% tier=origin;
--- config
    location / { origin_limit zone=z cost=10; empty_gif; }
--- request
GET /
--- error_log
has used 100% of its limit: 10 of 10
