//! The directives that configure the responses and the logging of a block's limits.

use crate::config::{HeaderStyle, LogLevel, Param, Tier, parse_status, parse_switch};
use crate::limiter::{HOUR, Millis, SECOND};
use crate::nginx::sys::client::Client;
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::value::ComplexValue;

/// An unset field is inherited from the parent block.
#[derive(Clone, Default)]
pub struct Settings {
    status: Option<u16>,
    log_level: Option<LogLevel>,
    dry_run: Option<bool>,
    request_usage: Option<bool>,
    jitter: Option<Millis>,
    headers: Option<HeaderStyle>,
    bypass: Vec<ComplexValue>,
}

impl Settings {
    pub fn get_status(&self, tier: Tier) -> u16 {
        self.status
            .unwrap_or(if tier == Tier::Upstream { 503 } else { 429 })
    }

    pub fn log_level(&self) -> LogLevel {
        self.log_level.unwrap_or(LogLevel::Error)
    }

    #[inline]
    pub fn is_dry_run(&self) -> bool {
        self.dry_run.unwrap_or(false)
    }

    pub fn requests_usage(&self) -> bool {
        self.request_usage.unwrap_or(true)
    }

    pub fn jitter(&self) -> Millis {
        self.jitter.unwrap_or(3 * SECOND)
    }

    #[inline]
    pub fn headers(&self) -> HeaderStyle {
        self.headers.unwrap_or(HeaderStyle::DEFAULT)
    }

    #[inline]
    pub fn has_bypass(&self) -> bool {
        !self.bypass.is_empty()
    }

    #[inline]
    pub fn is_bypassed(&self, client: impl Client) -> bool {
        self.bypass
            .iter()
            .any(|condition| condition.is_truthy(client))
    }

    pub(super) fn inherit(&mut self, parent: &Self) {
        self.status = self.status.or(parent.status);
        self.log_level = self.log_level.or(parent.log_level);
        self.dry_run = self.dry_run.or(parent.dry_run);
        self.request_usage = self.request_usage.or(parent.request_usage);
        self.jitter = self.jitter.or(parent.jitter);
        self.headers = self.headers.or(parent.headers);
        if self.bypass.is_empty() {
            self.bypass.clone_from(&parent.bypass);
        }
    }

    pub fn parse_bypass(&mut self, parser: &Parser, _: &[&str]) -> Result<(), ConfigFailure> {
        for argument in &parser.raw_arguments()[1..] {
            self.bypass.push(parser.compile_value(argument.as_bytes())?);
        }
        Ok(())
    }

    pub fn parse_status(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        parser.set_once(&mut self.status, parse_status(arguments[0])?)
    }

    pub fn parse_log_level(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        parser.set_once(&mut self.log_level, LogLevel::parse(arguments[0])?)
    }

    pub fn parse_dry_run(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        parser.set_once(&mut self.dry_run, parse_switch(arguments[0])?)
    }

    pub fn parse_request_usage(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        parser.set_once(&mut self.request_usage, parse_switch(arguments[0])?)
    }

    pub fn parse_jitter(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        parser.set_once(
            &mut self.jitter,
            Param::positional(arguments[0]).parse_duration(0..=HOUR)?,
        )
    }

    pub fn parse_headers(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        parser.set_once(&mut self.headers, HeaderStyle::parse(arguments)?)
    }
}
