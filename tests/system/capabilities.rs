//! The optional features of nginx and Redis that a test can name in `#[requires(..)]`.

use testbed::Config;
use testbed::redis::Redis;

/// `env!` makes Cargo recompile this crate, and so expand `#[requires]` again, on a change.
const DECLARED: &str = env!("ORIGIN_LIMIT_TEST_CAPABILITIES");

pub fn is_declared(name: &str) -> bool {
    DECLARED.split_whitespace().any(|declared| declared == name)
}

/// The error describes why the capability is unavailable.
fn probe_capability(name: &str) -> Result<(), String> {
    let stream = |directives| Config::new("").main(&format!("stream {{ {directives} }}"));
    let config = match name {
        "early_body_read" => Config::new("client_body_early_read on;"),
        "gunzip" => Config::new("gunzip on;"),
        "http3" => Config::new("http3 on;"),
        "lua" => Config::new("lua_code_cache on;"),
        "predicate_locations" => {
            // An older nginx parses `$uri` as a prefix, which cannot be nested in `/a`.
            Config::new("server { listen @ADDR@; location /a { location $uri {} } }")
        }
        "proxy_trailers" => Config::new("proxy_pass_trailers on;"),
        "slice" => Config::new("slice 1k;"),
        "stream" => stream("ssl_preread on; set_real_ip_from 127.0.0.1; ssl_session_tickets on;"),
        "stream_lua" => stream("lua_code_cache on;"),
        "stream_server_name" => stream("server { listen @ADDR@; server_name a.test; return 1; }"),
        "upstream_resolve" => {
            Config::new("upstream u { zone u 64k; resolver @ADDR@; server origin.test resolve; }")
        }
        "redis7" => {
            return match Redis::start().get_version() {
                (7.., _) => Ok(()),
                (major, minor) => Err(format!("the Redis version is {major}.{minor}")),
            };
        }
        _ => return Err("unknown capability".into()),
    };
    let check = config.without_module().check();
    if check.ok { Ok(()) } else { Err(check.output) }
}

#[test]
fn every_declared_capability_is_available() {
    for name in DECLARED.split_whitespace() {
        if let Err(reason) = probe_capability(name) {
            panic!("ORIGIN_LIMIT_TEST_CAPABILITIES declares {name}: {reason}");
        }
    }
}
