use Test::Nginx::Socket 'no_plan';

add_block_preprocessor(sub {
    my $block = shift;
    $block->set_value(http_config => "origin_limit_key \$client ${\$block->source};" . q{
        origin_limit_zone $client zone=api:1m quota=2r/h tier=origin;
    });
    $block->set_value(config => q{
        set_real_ip_from 127.0.0.1;
        location / { origin_limit zone=api cost=$arg_cost; return 200 "[$client]\n"; }
    } . ($block->source =~ /zone=paid/ ? "location /paid { origin_limit zone=paid; empty_gif; }" : ""));
});

no_long_string();
no_root_location();
run_tests();

__DATA__

=== TEST 1: header= gives the credential, or else the address
--- source: header=X-Api-Key
--- request eval
[("GET /") x 3]
--- more_headers eval
["X-Api-Key: alice", "X-Api-Key: alice\nX-Api-Key: alice", "X-Other: 1"]
--- response_body eval
["[alice]\n", "[alice]\n", "[ 127.0.0.1]\n"]
--- response_headers eval
[map "X-RateLimit-Remaining: $_", 1, 0, 1]



=== TEST 2: two different credentials are refused
--- source: header=X-Api-Key
--- request
GET /
--- more_headers
X-Api-Key: alice
X-Api-Key: bob
--- error_code: 400
--- response_body: {"error":"ambiguous_key"}



=== TEST 3: bearer ignores the spelling of the scheme
--- source: bearer
--- request eval
[("GET /") x 3]
--- more_headers eval
[map "Authorization: $_ token", "Bearer", "bearer", "BEARER  "]
--- error_code eval
[200, 200, 429]



=== TEST 4: address gives the network
--- source: address ipv4=24 ipv6=48
--- request eval
[("GET /") x 3]
--- more_headers eval
[map "X-Real-IP: $_", qw(192.0.2.7 64:ff9b::192.0.2.8 2001:db8:1:2::3)]
--- response_body eval
["[192.0.2.0/24]\n", "[192.0.2.0/24]\n", "[2001:db8:1::/48]\n"]



=== TEST 5: a cost rounds up, and one above the whole limit is not told to wait
--- source: address
--- request
GET /?cost=2.5
--- error_code: 429
--- response_headers
!Retry-After
--- response_body: {"error":"exceeds_limit"}



=== TEST 6: query= decodes the name and the value, and refuses a conflict
--- source: query=api_key
--- request eval
[map "GET /?$_", "api_key=%61bc", "api%5Fkey=abc", "api_key=x&API_KEY=abc"]
--- error_code eval
[200, 200, 400]
--- response_body eval
["[abc]\n", "[abc]\n", '{"error":"ambiguous_key"}']



=== TEST 7: cookie= gives the address for a conflict
--- source: cookie=sid
--- request eval
[("GET /") x 2]
--- more_headers eval
['Cookie: a=1; sid="%61bc"', "Cookie: sid=x; sid=abc"]
--- response_body eval
["[abc]\n", "[ 127.0.0.1]\n"]



=== TEST 8: basic with ignore_case gives the folded user name
--- source: basic ignore_case
--- request
GET /
--- more_headers
Authorization: Basic REFOQTp4
--- response_body
[dana]



=== TEST 9: empty_key=reject answers 403, and draft-12 describes the quota
--- source: address; origin_limit_zone $arg_key zone=paid:1m quota=2r/m tier=origin empty_key=reject; origin_limit_headers draft-12
--- request eval
["GET /paid", "GET /paid?key=a"]
--- error_code eval
[403, 200]
--- response_headers eval
["!RateLimit", 'RateLimit: "paid";a=1;w=60']



=== TEST 10: field= gives the account in a form or in JSON, and refuses two accounts
--- source: field=user.name ignore_case
--- request eval
["POST /\nuser%5Bname%5D=Dana", qq(POST /\n{"user":{"name":"dana"}}), "POST /\n{", "POST /\nuser.name=a&user.name=b"]
--- error_code eval
[200, 200, 200, 400]
--- response_body eval
["[dana]\n", "[dana]\n", "[ 127.0.0.1]\n", '{"error":"ambiguous_key"}']



=== TEST 11: the variables name the key and the reason
--- source: address; add_header X-Key "$origin_limit_reason $origin_limit_label $origin_limit_used/$origin_limit_limit $origin_limit_id" always
--- request eval
["GET /?cost=2", "GET /"]
--- error_code eval
[200, 429]
--- response_headers_like eval
[map "X-Key: $_ ?127.0.0.1 2/2 [0-9a-f]+", "", "over_limit"]
