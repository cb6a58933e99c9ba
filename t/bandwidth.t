use Test::Nginx::Socket 'no_plan';

no_long_string();
no_root_location();
run_tests();

__DATA__

=== TEST 1: bandwidth= delays a response, and leaves it unchanged
--- http_config
    origin_limit_zone $origin_limit_addr zone=z:1m bandwidth=100k;
    log_format duration "paced for $request_time";
--- config
    location / { origin_limit zone=z; access_log logs/error.log duration; }
--- user_files eval
">>> body\n" . ("x" x 50000) . "\n"
--- request
GET /body
--- response_body eval
("x" x 50000) . "\n"
--- error_log eval
qr/paced for (?!0\.[012])/



=== TEST 2: a response within burst= is not delayed
--- http_config
    origin_limit_zone $origin_limit_addr zone=z:1m bandwidth=1k;
--- config
    location / { origin_limit zone=z burst=60k; }
--- user_files eval
">>> body\n" . ("x" x 50000) . "\n"
--- request
GET /body
--- response_body eval
("x" x 50000) . "\n"



=== TEST 3: direction=upload does not delay a response
--- http_config
    origin_limit_zone $origin_limit_addr zone=z:1m bandwidth=1;
--- config
    location / { origin_limit zone=z direction=upload; return 200 "unpaced\n"; }
--- request
GET /
--- response_body
unpaced



=== TEST 4: cost= does not apply to a bandwidth
--- http_config
    origin_limit_zone $origin_limit_addr zone=z:1m bandwidth=1m;
--- config
    location / { origin_limit zone=z cost=2; }
--- must_die
--- error_log
"cost=2" does not apply to the bandwidth= zone "z"
