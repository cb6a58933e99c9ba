//! The table of directives.

use std::ffi::{CStr, c_char, c_void};

use nginx_sys::*;

use super::conf::main_conf::MainConf;
use super::conf::scope::Scope;
use super::conf::server::ServerConf;
use super::conf::settings::Settings;
use super::conf::upstream_block::UpstreamBlock;
use super::conf::zones::Zones;
use super::http::{api, usage, variables};
use super::sys::commands::{Parse, build_commands, run_directive};

/// The part of the configuration that a directive changes, and the parser of its arguments.
#[derive(Clone, Copy)]
enum Handler {
    Main(Parse<MainConf>),
    Declaration(Parse<Zones>),
    Block(Parse<Scope>),
    Setting(Parse<Settings>),
    /// Enables the gate of its upstream.
    Gate(Parse<UpstreamBlock>),
    /// The first parser applies in an `upstream`, the second elsewhere.
    GateOrBlock(Parse<UpstreamBlock>, Parse<Scope>),
}

use Handler::{Block, Declaration, Gate, GateOrBlock, Main, Setting};

const HTTP: u32 = NGX_HTTP_MAIN_CONF;
const LOCATION: u32 = NGX_HTTP_LOC_CONF;
const UPSTREAM: u32 = NGX_HTTP_UPS_CONF;
const SCOPE: u32 = HTTP | NGX_HTTP_SRV_CONF | LOCATION;
const ONE_ARGUMENT: u32 = NGX_CONF_TAKE1;
const ONE_OR_MORE: u32 = NGX_CONF_1MORE;

#[rustfmt::skip]
const DIRECTIVES: &[(&CStr, u32, Handler)] = &[
    (c"origin_limit_zone", HTTP | ONE_OR_MORE, Declaration(Zones::parse_zone)),
    (c"origin_limit_key", HTTP | ONE_OR_MORE, Main(variables::parse_key_directive)),
    (c"origin_limit_redis", HTTP | ONE_OR_MORE, Declaration(Zones::parse_redis)),
    (c"origin_limit", SCOPE | UPSTREAM | ONE_OR_MORE, GateOrBlock(UpstreamBlock::parse_limit, Scope::parse_limit)),
    (c"origin_limit_bypass", SCOPE | UPSTREAM | ONE_OR_MORE, Setting(Settings::parse_bypass)),
    (c"origin_limit_status", SCOPE | UPSTREAM | ONE_ARGUMENT, Setting(Settings::parse_status)),
    (c"origin_limit_log_level", SCOPE | UPSTREAM | ONE_ARGUMENT, Setting(Settings::parse_log_level)),
    (c"origin_limit_dry_run", SCOPE | UPSTREAM | ONE_ARGUMENT, Setting(Settings::parse_dry_run)),
    (c"origin_limit_price", HTTP | ONE_OR_MORE, Declaration(|zones, _, arguments| zones.meters.parse_price(arguments))),
    (c"origin_limit_request_usage", SCOPE | ONE_ARGUMENT, Setting(Settings::parse_request_usage)),
    (c"origin_limit_jitter", SCOPE | ONE_ARGUMENT, Setting(Settings::parse_jitter)),
    (c"origin_limit_headers", SCOPE | ONE_OR_MORE, Setting(Settings::parse_headers)),
    (c"origin_limit_queue", UPSTREAM | ONE_OR_MORE, Gate(UpstreamBlock::parse_queue)),
    (c"origin_limit_stale", UPSTREAM | ONE_ARGUMENT, Gate(UpstreamBlock::parse_stale)),
    (c"origin_limit_retry", UPSTREAM | ONE_OR_MORE, Gate(UpstreamBlock::parse_retry)),
    (c"origin_limit_adaptive", UPSTREAM | ONE_OR_MORE, Gate(UpstreamBlock::parse_adaptive)),
    (c"origin_limit_backoff", UPSTREAM | ONE_OR_MORE, Gate(UpstreamBlock::parse_backoff)),
    (c"origin_limit_usage", LOCATION | ONE_OR_MORE, Block(usage::parse_usage_directive)),
    (c"origin_limit_metrics", LOCATION | NGX_CONF_NOARGS, Block(api::parse_metrics)),
    (c"origin_limit_api", LOCATION | NGX_CONF_ANY, Block(api::parse_api)),
];

pub static mut COMMANDS: [ngx_command_t; DIRECTIVES.len() + 1] =
    build_commands(DIRECTIVES, handle_directive);

unsafe extern "C" fn handle_directive(
    cf: *mut ngx_conf_t,
    command: *mut ngx_command_t,
    _: *mut c_void,
) -> *mut c_char {
    // SAFETY: nginx passes its parser and one of `COMMANDS`. The module's callbacks created the three
    // configurations with these types, and they are not aliased during parsing.
    unsafe {
        run_directive(cf, |parser, arguments| {
            let [main_conf, server_conf, scope] = parser.module_confs();
            let get_upstream = || &mut (*server_conf.cast::<ServerConf>()).upstream_block;
            let get_scope = || &mut *scope.cast::<Scope>();
            match (
                DIRECTIVES[(*command).offset].2,
                parser.is_in_block(UPSTREAM),
            ) {
                (Main(parse), _) => parse(&mut *main_conf.cast(), parser, arguments),
                (Declaration(parse), _) => parse(
                    &mut (*main_conf.cast::<MainConf>()).zones,
                    parser,
                    arguments,
                ),
                (Block(parse), _) | (GateOrBlock(_, parse), false) => {
                    parse(get_scope(), parser, arguments)
                }
                (Setting(parse), false) => parse(&mut get_scope().settings, parser, arguments),
                (Setting(parse), true) => {
                    parse(&mut get_upstream().scope.settings, parser, arguments)
                }
                (Gate(parse), _) | (GateOrBlock(parse, _), true) => {
                    let block = get_upstream();
                    block
                        .location
                        .get_or_insert_with(|| parser.source_location());
                    parse(block, parser, arguments)
                }
            }
        })
    }
}
