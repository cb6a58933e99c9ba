use Test::Nginx::Socket 'no_plan';

add_block_preprocessor(sub {
    my $block = shift;
    $block->set_value(http_config => q{
        origin_limit_zone all zone=hourly:64k quota=2r/h;
        origin_limit_zone all zone=spare:64k quota=1r/h;
        origin_limit_zone all zone=brief:64k quota=1 window=100ms;
    } . "upstream backend { server 127.0.0.1:$ENV{TEST_NGINX_CLIENT_PORT}; ${\$block->upstream} }");
    $block->set_value(config => q{
        location / { proxy_pass http://backend/gif; }
        location /gif { empty_gif; }
        location /busy { proxy_pass http://backend/later; }
        location /later { add_header Retry-After 30 always; return 429; }
    });
});

no_long_string();
no_root_location();
run_tests();

__DATA__

=== TEST 1: origin_limit in an upstream
--- upstream: origin_limit zone=hourly;
--- request eval
[("GET /") x 3]
--- error_code eval
[200, 200, 503]
--- response_headers eval
[map "X-Origin-Limiter: $_", qw(passed passed exhausted)]



=== TEST 2: origin_limit_queue
--- upstream: origin_limit zone=brief; origin_limit_queue 1;
--- request eval
[("GET /") x 3]
--- error_code eval
[200, 200, 200]



=== TEST 3: origin_limit_retry
--- upstream: origin_limit zone=hourly; origin_limit_retry zone=spare if=$arg_hedged;
--- request eval
[map "GET /?hedged=$_", qw(1 1 0)]
--- error_code eval
[200, 503, 200]



=== TEST 4: origin_limit_adaptive
--- upstream: origin_limit zone=hourly; origin_limit_adaptive zone=hourly errors=1% max=50%;
--- request eval
[("GET /") x 2]
--- error_code eval
[200, 503]



=== TEST 5: priority=, fair=, fair_by= and weight=
--- upstream: origin_limit zone=brief; origin_limit_queue 1 priority=$arg_priority fair=$arg_tenant fair_by=time weight=$arg_tenant;
--- request eval
[map "GET /?priority=$_&tenant=$_", qw(9 0 none)]
--- error_code eval
[200, 200, 200]



=== TEST 6: origin_limit_backoff
--- upstream: origin_limit zone=hourly; origin_limit_backoff zone=hourly max=20s;
--- request eval
["GET /busy", "GET /"]
--- error_code eval
[429, 503]
--- response_headers_like eval
["Retry-After: 30", "Retry-After: (20|1\\d)"]
