//! The directives of the `stream` block.

use std::ffi::{CStr, c_char, c_void};

use nginx_sys::{NGX_CONF_1MORE, NGX_CONF_TAKE1, ngx_command_t, ngx_conf_t};

use super::conf::{ServerConf, StreamConf};
use crate::config::{ConfigError, KeySource, KeySpec};
use crate::nginx::adapter::variables;
use crate::nginx::conf::scope::Scope;
use crate::nginx::conf::settings::Settings;
use crate::nginx::conf::zones::Zones;
use crate::nginx::sys::commands::{Parse, build_commands, run_directive};
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::stream::{STREAM_MAIN_CONF, STREAM_SERVER_CONF, Session, StreamParser};

/// The part of the configuration that a directive changes, and the parser of its arguments.
#[derive(Clone, Copy)]
enum Handler {
    Main(Parse<StreamConf>),
    Declaration(Parse<Zones>),
    Block(Parse<Scope>),
    Setting(Parse<Settings>),
}

use Handler::{Block, Declaration, Main, Setting};

const SCOPE: u32 = STREAM_MAIN_CONF | STREAM_SERVER_CONF;

#[rustfmt::skip]
const DIRECTIVES: &[(&CStr, u32, Handler)] = &[
    (c"origin_limit_zone", STREAM_MAIN_CONF | NGX_CONF_1MORE, Declaration(Zones::parse_zone)),
    (c"origin_limit_key", STREAM_MAIN_CONF | NGX_CONF_1MORE, Main(parse_key)),
    (c"origin_limit_redis", STREAM_MAIN_CONF | NGX_CONF_1MORE, Declaration(Zones::parse_redis)),
    (c"origin_limit", SCOPE | NGX_CONF_1MORE, Block(parse_limit)),
    (c"origin_limit_bypass", SCOPE | NGX_CONF_1MORE, Setting(Settings::parse_bypass)),
    (c"origin_limit_log_level", SCOPE | NGX_CONF_TAKE1, Setting(Settings::parse_log_level)),
    (c"origin_limit_dry_run", SCOPE | NGX_CONF_TAKE1, Setting(Settings::parse_dry_run)),
];

pub static mut COMMANDS: [ngx_command_t; DIRECTIVES.len() + 1] =
    build_commands(DIRECTIVES, handle_directive);

unsafe extern "C" fn handle_directive(
    cf: *mut ngx_conf_t,
    command: *mut ngx_command_t,
    _: *mut c_void,
) -> *mut c_char {
    // SAFETY: nginx passes its parser and one of `COMMANDS`. The module's callbacks created both
    // configurations with these types, and they are not aliased during parsing.
    unsafe {
        run_directive(cf, |parser, arguments| {
            let stream_conf = &mut *StreamParser::new(parser).main_conf().cast::<StreamConf>();
            let scope = &mut (*StreamParser::new(parser).server_conf().cast::<ServerConf>()).scope;
            match DIRECTIVES[(*command).offset].2 {
                Main(parse) => parse(stream_conf, parser, arguments),
                Declaration(parse) => parse(&mut stream_conf.zones, parser, arguments),
                Block(parse) => parse(scope, parser, arguments),
                Setting(parse) => parse(&mut scope.settings, parser, arguments),
            }
        })
    }
}

fn parse_key(
    conf: &mut StreamConf,
    parser: &Parser,
    arguments: &[&str],
) -> Result<(), ConfigFailure> {
    let spec = KeySpec::parse(arguments)?;
    if spec.source != KeySource::Address {
        let problem = "a stream session has no headers, arguments or body";
        return Err(ConfigError::conflict(problem, "use address").into());
    }
    conf.keys
        .push(variables::define_key::<Session>(parser, spec)?);
    Ok(())
}

fn parse_limit(
    scope: &mut Scope,
    parser: &Parser,
    arguments: &[&str],
) -> Result<(), ConfigFailure> {
    if arguments
        .iter()
        .any(|argument| argument.starts_with("meter="))
    {
        return Err(ConfigError::conflict("meter= works only in http", "remove it").into());
    }
    scope.parse_limit(parser, arguments)
}
