//! `resty.origin_limit` in the `stream` subsystem, where there is no HTTP request.

use testbed::{Config, Connection, project_root};

const SCRIPT: &str = r#"
    local limit = require "resty.origin_limit"
    for _, zone in ipairs({ "api", "api", "slots" }) do
        local allowed, detail = limit.incoming(zone, "a")
        ngx.say(tostring(allowed), " ", detail)
    end"#;

fn build_config(http: &str) -> Config {
    let zones = "origin_limit_zone $arg_key zone=api:64k quota=$arg_plan default=1 window=1h;
                 origin_limit_zone $arg_key zone=slots:64k concurrency=1;";
    Config::new(format!("{zones} {http}"))
        .set("ROOT", project_root().display())
        .set("SCRIPT", SCRIPT)
}

#[track_caller]
fn assert_quota_is_charged_and_slot_is_refused(output: &str) {
    assert!(output.starts_with("true 0\nfalse 0\nnil "), "{output}");
    assert!(output.contains("concurrency"), "{output}");
}

#[testbed::requires(stream_lua)]
#[test]
fn openresty_session_can_charge_a_quota_but_not_acquire_a_slot() {
    let stream = r#"stream {
        lua_package_path "@ROOT@/lua/?.lua;;";
        server { listen @ADDR@; content_by_lua_block { @SCRIPT@ } }
    }"#;
    let nginx = build_config("").main(stream).start();
    let output = std::io::read_to_string(Connection::open(nginx.addr()).stream()).unwrap();
    assert_quota_is_charged_and_slot_is_refused(&output);
}

/// Debian has no Lua module for `stream`, so this runs the library's `stream` branch in `http`.
/// If the library passed the request to the module, `plan=9` would raise the quota.
#[testbed::requires(lua)]
#[test]
fn simulated_session_can_charge_a_quota_but_not_acquire_a_slot() {
    let http = r#"lua_package_path "@ROOT@/lua/?.lua;;";
        init_by_lua_block { require "ngx.semaphore"; ngx.config.subsystem = "stream" }
        server { listen @ADDR@; location / { content_by_lua_block { @SCRIPT@ } } }"#;
    let nginx = build_config(http).start();
    assert_quota_is_charged_and_slot_is_refused(&nginx.get("/?plan=9").text());
}
