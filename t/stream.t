use Test::Nginx::Socket 'no_plan';

$ENV{TEST_NGINX_HTML_DIR} = html_dir();

no_long_string();
no_root_location();
run_tests();

__DATA__

=== TEST 1: a stream quota closes the connection that exceeds it
--- main_config
    stream {
        origin_limit_zone all zone=z:1m quota=2r/h;
        server {
            listen unix:$TEST_NGINX_HTML_DIR/stream.sock;
            origin_limit zone=z;
            proxy_pass unix:$TEST_NGINX_HTML_DIR/backend.sock;
        }
    }
--- http_config
    server { listen unix:$TEST_NGINX_HTML_DIR/backend.sock; return 200; }
--- config
    location / { proxy_pass http://unix:$TEST_NGINX_HTML_DIR/stream.sock; }
--- request eval
["GET /", "GET /", "GET /"]
--- error_code eval
[200, 200, 502]



=== TEST 2: a zone that differs between http and stream is an error
--- main_config
    stream { origin_limit_zone all zone=z:1m quota=2r/h; }
--- http_config
    origin_limit_zone all zone=z:1m quota=3r/h;
--- config
--- must_die
--- error_log
zone "z" is declared differently in http and in stream



=== TEST 3: meter=messages does not count requests
--- http_config
    origin_limit_zone all zone=z:1m quota=1r/h;
--- config
    location / { origin_limit zone=z meter=messages; empty_gif; }
--- request eval
["GET /", "GET /"]
--- error_code eval
[200, 200]
