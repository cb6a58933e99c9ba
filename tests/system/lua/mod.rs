//! The Lua library `resty.origin_limit`.

mod stream;

use serde_json::{Value, json};
use testbed::redis::Redis;
use testbed::{Backend, Config, Nginx, Request, project_root, wait_until};

/// `/lua` runs `script`, where `print_result` prints a call's results as JSON.
fn start_nginx(zones: &str, locations: &str, script: &str) -> Nginx {
    let config = Config::new(
        r#"lua_package_path "@ROOT@/lua/?.lua;;";
        @ZONES@
        init_by_lua_block {
            limit = require "resty.origin_limit"
            init_error = select(2, limit.incoming("api", "key"))
            function print_result(allowed, remaining, reset, max_permits, delay, source)
                local fields, results = {}, allowed == nil and { err = remaining } or {
                    allowed = allowed, remaining = remaining, reset = reset, limit = max_permits, delay = delay, source = source,
                }
                for name, value in pairs(results) do
                    local text = type(value) == "string" and ("%q"):format(value) or tostring(value)
                    fields[#fields + 1] = ("%q:%s"):format(name, text)
                end
                ngx.say("{", table.concat(fields, ","), "}")
            end
        }
        server {
            listen @ADDR@;
            location /lua { lua_check_client_abort on; content_by_lua_block { @SCRIPT@ } }
            @LOCATIONS@
        }"#,
    )
    .set("ROOT", project_root().display())
    .set("ZONES", zones)
    .set("LOCATIONS", locations)
    .set("SCRIPT", script);
    config.start()
}

fn get_results(nginx: &Nginx, target: &str) -> Vec<Value> {
    let text = nginx.get(target).text();
    text.lines()
        .map(|line| serde_json::from_str(line).expect(&text))
        .collect()
}

fn collect_field(results: &[Value], name: &str) -> Value {
    results.iter().map(|result| result[name].clone()).collect()
}

const API_ZONE: &str = "origin_limit_zone $arg_key zone=api:1m quota=5r/h tier=origin";
const LIMITED_LOCATION: &str = "location /limited { origin_limit zone=api; empty_gif; }";

fn format_redis_zone(redis: &Redis, timeout: &str) -> String {
    format!(
        "origin_limit_redis main {} timeout={timeout}; {API_ZONE} redis=main;",
        redis.url()
    )
}

#[testbed::requires(lua)]
#[test]
fn shares_counts_with_directives_locally_and_in_redis() {
    let script = r#"
        print_result(limit.peek("api", "a"))
        print_result(limit.incoming("api", "a", 3))
        print_result(limit.incoming("api", "a", 2))
        print_result(limit.reset("api", "a"))
        print_result(limit.incoming("api", "a"))"#;
    let redis = Redis::start();
    for (zones, source) in [
        (format!("{API_ZONE};"), "local"),
        (format_redis_zone(&redis, "20s"), "redis"),
    ] {
        let nginx = start_nginx(&zones, LIMITED_LOCATION, script);
        let get_remaining = || {
            nginx
                .get("/limited?key=a")
                .parse_integer_header("X-RateLimit-Remaining")
        };
        assert_eq!(get_remaining(), 4);
        let results = get_results(&nginx, "/lua");
        assert_eq!(
            collect_field(&results, "allowed"),
            json!([true, true, false, true, true])
        );
        assert_eq!(
            collect_field(&results, "remaining"),
            json!([4, 1, 1, null, 4])
        );
        assert!((3500..=3600).contains(&results[2]["reset"].as_u64().unwrap()));
        assert_eq!(results[3], json!({ "allowed": true }));
        assert_eq!(
            results[4],
            json!({ "allowed": true, "limit": 5, "remaining": 4, "reset": 3600, "delay": 0, "source": source })
        );
        assert_eq!(get_remaining(), 3);
    }
}

#[testbed::requires(lua)]
#[test]
fn reads_plan_from_request_or_options_and_burst_from_options() {
    let zones = "origin_limit_zone $arg_key zone=api:1m quota=$arg_plan default=2 window=1h;
                 origin_limit_zone $arg_key zone=rate:1m rate=1r/h;";
    let script = r#"
        print_result(limit.incoming("api", 1))
        print_result(limit.incoming("api", "1", 1, { quota = 50 }))
        print_result(limit.incoming("api", "1", 1, { quota = "unlimited" }))
        print_result(limit.incoming("api", ""))
        for _ = 1, 3 do print_result(limit.incoming("rate", "a", 1, { burst = 1 })) end
        local done, result = require("ngx.semaphore").new()
        ngx.timer.at(0, function() result = { limit.incoming("api", "in a timer") }; done:post() end)
        done:wait(30)
        print_result(unpack(result))"#;
    let nginx = start_nginx(zones, "", script);
    let results = get_results(&nginx, "/lua?plan=9");
    assert_eq!(
        collect_field(&results, "remaining"),
        json!([8, 48, null, null, 1, 0, 0, 1])
    );
    assert_eq!(
        collect_field(&results[2..7], "allowed"),
        json!([true, true, true, true, false])
    );
    assert_eq!(results[5]["delay"], 3600);
}

#[testbed::requires(lua)]
#[test]
fn numeric_key_is_formatted_without_rounding() {
    let script = r#"
        print_result(limit.incoming("api", 1234567890123456))
        print_result(limit.incoming("api", 1234567890123457))
        print_result(limit.incoming("api", "1234567890123457"))"#;
    let nginx = start_nginx(&format!("{API_ZONE};"), "", script);
    assert_eq!(
        collect_field(&get_results(&nginx, "/lua"), "remaining"),
        json!([4, 4, 3])
    );
}

#[testbed::requires(lua)]
#[test]
fn holds_concurrency_slot_until_request_ends() {
    let (backend, latch) = Backend::start_blocking();
    let location = format!(
        r#"location /proxied {{
               access_by_lua_block {{ if not limit.incoming("api", "a") then ngx.exit(429) end }}
               proxy_pass http://{};
           }}"#,
        backend.addr()
    );
    let zone = "origin_limit_zone $arg_key zone=api:1m concurrency=1;";
    let nginx = start_nginx(zone, &location, "");
    let mut blocked_connection = nginx.connect();
    blocked_connection.write(&Request::get("/proxied/hold"));
    wait_until("the request to reach the backend", || {
        backend.in_flight_count() == 1
    });
    assert_eq!(nginx.get("/proxied").status, 429);
    latch.open();
    assert_eq!(blocked_connection.read().status, 200);
    assert_eq!(
        nginx.collect_statuses(&Request::get("/proxied"), 2),
        [200, 200]
    );
}

#[testbed::requires(lua)]
#[test]
fn invalid_call_returns_nil_and_an_error_message() {
    let redis = Redis::start();
    let script = r#"
        print_result(nil, init_error)
        print_result(limit.incoming("undefined_zone", "a"))
        print_result(limit.incoming(nil, "a"))
        print_result(limit.incoming("api", nil))
        for _, cost in ipairs({ -1, 0 / 0, "1" }) do print_result(limit.incoming("api", "a", cost)) end
        print_result(limit.incoming("api", "a", 1, true))
        print_result(limit.incoming("api", "a", 1, { burst = -1 }))"#;
    let header_filter_location = r#"location /late {
        header_filter_by_lua_block { ngx.header.err = select(2, limit.incoming("api", "a")) }
        empty_gif;
    }"#;
    let nginx = start_nginx(
        &format_redis_zone(&redis, "20s"),
        header_filter_location,
        script,
    );
    nginx.reload();
    let expected_errors =
        "init_by_lua,undefined_zone,zone,key,cost,cost,cost,options,burst".split(',');
    let results = get_results(&nginx, "/lua");
    assert_eq!(results.len(), expected_errors.clone().count());
    for (result, expected_error) in results.iter().zip(expected_errors) {
        assert!(
            result["err"].as_str().unwrap().contains(expected_error),
            "{result}"
        );
    }
    assert!(
        nginx
            .get("/late")
            .header("err")
            .unwrap()
            .contains("header_filter phase")
    );
}

#[testbed::requires(lua)]
#[test]
fn pending_redis_call_is_nonblocking_and_cancellable() {
    let redis = Redis::start();
    let script = r#"
        if ngx.var.arg_kill then
            ngx.thread.kill(ngx.thread.spawn(limit.incoming, "api", "killed"))
            collectgarbage()
            collectgarbage()
            return print_result(true)
        end
        print_result(limit.incoming("api", ngx.var.arg_key))"#;
    let nginx = start_nginx(&format_redis_zone(&redis, "20s"), "", script);
    assert_eq!(get_results(&nginx, "/lua?key=a")[0]["source"], "redis");

    redis.suspend();
    let [mut waiting_connection, mut aborted_connection] = [nginx.connect(), nginx.connect()];
    waiting_connection.write(&Request::get("/lua?key=a"));
    aborted_connection.write(&Request::get("/lua?key=b"));
    assert_eq!(get_results(&nginx, "/lua?kill=1")[0]["allowed"], true);
    aborted_connection.abort();
    assert_eq!(get_results(&nginx, "/lua?kill=1")[0]["allowed"], true);
    redis.resume();

    let result = waiting_connection.read().json();
    assert_eq!(
        (&result["source"], &result["remaining"]),
        (&json!("redis"), &json!(3))
    );
}

#[testbed::requires(lua)]
#[test]
fn redis_outage_uses_fallback_and_reset_returns_an_error() {
    let mut redis = Redis::start();
    redis.kill();
    let script =
        r#"print_result(limit.incoming("api", "a")) print_result(limit.reset("api", "a"))"#;
    let nginx = start_nginx(&format_redis_zone(&redis, "45ms"), "", script);
    let results = get_results(&nginx, "/lua");
    assert_eq!(results[0]["source"], "fallback");
    assert!(
        results[1]["err"]
            .as_str()
            .unwrap()
            .contains("only this node")
    );
}

#[testbed::requires(lua)]
#[test]
fn rejects_reset_of_concurrency_zone() {
    let script = r#"
        print_result(limit.incoming("api", "a"))
        print_result(limit.reset("api", "a"))
        print_result(limit.incoming("api", "a"))"#;
    let zone = "origin_limit_zone $arg_key zone=api:1m concurrency=1;";
    let nginx = start_nginx(zone, "", script);
    let results = get_results(&nginx, "/lua");
    assert_eq!(
        collect_field(&results, "allowed"),
        json!([true, null, false])
    );
    assert!(results[1]["err"].as_str().unwrap().contains("slots"));
}

#[testbed::requires(lua)]
#[test]
fn refunds_thread_killed_during_redis_call() {
    let redis = Redis::start();
    let script = r#"
        if ngx.var.arg_kill then
            ngx.thread.kill(ngx.thread.spawn(limit.incoming, "api", "a", 3))
            return print_result(true)
        end
        print_result(limit.incoming("api", "a", tonumber(ngx.var.arg_cost)))"#;
    let nginx = start_nginx(&format_redis_zone(&redis, "20s"), "", script);
    assert_eq!(get_results(&nginx, "/lua?cost=1")[0]["remaining"], 4);
    redis.suspend();
    assert_eq!(get_results(&nginx, "/lua?kill=1")[0]["allowed"], true);
    redis.resume();
    wait_until("the refund", || {
        get_results(&nginx, "/lua?cost=0")[0]["remaining"] == 4
    });
    assert_eq!(get_results(&nginx, "/lua?cost=4")[0]["allowed"], true);
}

#[testbed::requires(lua)]
#[test]
fn thread_killed_after_the_redis_reply_is_refunded() {
    let redis = Redis::start();
    let script = r#"
        if ngx.var.arg_kill then
            collectgarbage("stop")
            local first = ngx.thread.spawn(function()
                limit.incoming("api", "other")
                ngx.exit(200)
            end)
            ngx.thread.spawn(limit.incoming, "api", "a", 3)
            ngx.thread.wait(first)
        end
        print_result(limit.incoming("api", "a", tonumber(ngx.var.arg_cost)))"#;
    let nginx = start_nginx(&format_redis_zone(&redis, "20s"), "", script);
    assert_eq!(get_results(&nginx, "/lua?cost=1")[0]["remaining"], 4);
    assert_eq!(nginx.get("/lua?kill=1").status, 200);
    wait_until("the refund", || {
        get_results(&nginx, "/lua?cost=0")[0]["remaining"] == 4
    });
}

#[testbed::requires(lua)]
#[test]
fn parses_plans_like_directives_and_omits_reset_when_cost_exceeds_limit() {
    let script = r#"
        print_result(limit.incoming("api", "a", 1, { quota = "1000.0" }))
        print_result(limit.incoming("api", "b", 1, { quota = 2.9 }))
        print_result(limit.incoming("api", "c", 1, { quota = " Unlimited " }))
        print_result(limit.incoming("api", "d", 2.5))
        print_result(limit.incoming("api", "e", 11))
        print_result(limit.peek("api", "e", math.huge))
        print_result(limit.incoming("api", "f", 1, { quota = 0 }))"#;
    let redis = Redis::start();
    for redis_parameter in ["", "redis=main"] {
        let zones = format!(
            "origin_limit_redis main {} timeout=20s;
             origin_limit_zone $arg_key zone=api:1m quota=$arg_plan default=2 window=1h {redis_parameter};",
            redis.url()
        );
        let nginx = start_nginx(&zones, "", script);
        let results = get_results(&nginx, "/lua?plan=1e1");
        assert_eq!(
            collect_field(&results, "limit"),
            json!([1000, 2, null, 10, 10, 10, 0])
        );
        assert_eq!(
            collect_field(&results[4..], "allowed"),
            json!([false, false, false])
        );
        assert_eq!(results[3]["remaining"], 7);
        assert_eq!(
            collect_field(&results[4..], "reset"),
            json!([null, null, null])
        );
    }
}

#[testbed::requires(lua)]
#[test]
fn duplicate_key_header_does_not_bypass_a_quota() {
    let script = r#"print_result(limit.incoming("api", ngx.var[ngx.var.arg_variable]))"#;
    for variable in ["client", "http_x_api_key"] {
        let zones = format!(
            "origin_limit_key $client header=X-Api-Key;
             origin_limit_zone ${variable} zone=api:1m quota=3r/h;"
        );
        let nginx = start_nginx(&zones, "", script);
        let base_request =
            Request::get(format!("/lua?variable={variable}")).header("X-Api-Key", "alice");
        let is_allowed = |second_key: &str| {
            let request = base_request.clone().header("X-Api-Key", second_key);
            nginx.send(&request).json()["allowed"].clone()
        };
        assert_eq!(nginx.send(&base_request).json()["allowed"], true);
        assert_eq!(
            ["alice"; 3].map(is_allowed),
            [true, true, false],
            "{variable}"
        );
        assert_eq!(["1", "2"].map(is_allowed), [false, false], "{variable}");
    }
}
