use Test::Nginx::Socket 'no_plan';

no_long_string();
no_root_location();
run_tests();

__DATA__

=== TEST 1: meter=tokens reserves an estimate, and charges the reported usage
--- http_config
    origin_limit_zone all zone=z:1m quota=1000r/h tier=origin;
--- config
    location /v1/ {
        origin_limit zone=z meter=tokens;
        return 200 '{"usage":{"prompt_tokens":300,"completion_tokens":100}}';
    }
--- request eval
[("POST /v1/chat/completions\n" . '{"prompt":"12345678","max_tokens":298}') x 3]
--- error_code eval
[200, 200, 429]
--- response_headers eval
[map "x-ratelimit-remaining-tokens: $_", 700, 300, 200]



=== TEST 2: cutoff ends a stream with an error event when the budget is spent
--- http_config
    origin_limit_price m input=0 output=2;
    origin_limit_zone all zone=z:1m quota=10 period=month tier=origin;
--- config
    location /v1/ {
        origin_limit zone=z meter=price cutoff;
        origin_limit_request_usage off;
        return 200 'data: {"delta":{"text":"six tokens of some text"}}\n\ndata: {"delta":{"text":"more"}}\n\n';
    }
--- request
POST /v1/messages
{"model":"m","stream":true}
--- response_body_like: ^data: [^\n]+\n\nevent: error\ndata: [^\n]+"reason":"over_limit"[^\n]+\n\n$
--- error_log
cutting off a stream (over_limit) by zone "z"
