//! The parsed directives of an `upstream` block, before their zones are resolved.

use super::limit::DeclaredLimit;
use super::scope::Scope;
use crate::config::{AdaptiveSpec, BackoffSpec, ConfigError, QueueSpec, RetrySpec, StalePolicy};
use crate::nginx::sys::parser::{ConfigFailure, Parser, SourceLocation};
use crate::nginx::sys::value::ComplexValue;

#[derive(Default)]
pub struct UpstreamBlock {
    pub scope: Scope,
    /// The location of the block's first gate directive, if it has one.
    pub location: Option<SourceLocation>,
    pub queue: Option<QueueSpec>,
    pub priority: Option<ComplexValue>,
    pub fair: Option<ComplexValue>,
    pub weight: Option<ComplexValue>,
    pub stale: Option<StalePolicy>,
    pub retry: Option<(&'static DeclaredLimit, Option<ComplexValue>)>,
    pub adaptive: Vec<(AdaptiveSpec, SourceLocation)>,
    pub backoff: Option<(BackoffSpec, SourceLocation)>,
}

impl UpstreamBlock {
    pub fn parse_limit(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        if arguments == ["off"] {
            return Err(
                ConfigError::conflict("an upstream inherits no limits", "remove \"off\"").into(),
            );
        }
        self.scope.parse_limit(parser, arguments)
    }

    pub fn parse_queue(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        let spec = QueueSpec::parse(arguments)?;
        let compile =
            |text: &Option<String>| text.as_deref().map(|text| parser.compile_value(text));
        self.priority = compile(&spec.priority).transpose()?;
        self.fair = compile(&spec.fair).transpose()?;
        self.weight = compile(&spec.weight).transpose()?;
        parser.set_once(&mut self.queue, spec)
    }

    pub fn parse_backoff(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        parser.set_once(
            &mut self.backoff,
            (BackoffSpec::parse(arguments)?, parser.source_location()),
        )
    }

    pub fn parse_stale(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        parser.set_once(&mut self.stale, StalePolicy::parse(arguments[0])?)
    }

    pub fn parse_retry(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        let RetrySpec { limit, condition } = RetrySpec::parse(arguments)?;
        let condition = condition
            .map(|text| parser.compile_value(text))
            .transpose()?;
        parser.set_once(
            &mut self.retry,
            (DeclaredLimit::new(parser, limit)?, condition),
        )
    }

    pub fn parse_adaptive(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        self.adaptive
            .push((AdaptiveSpec::parse(arguments)?, parser.source_location()));
        Ok(())
    }
}
