//! `origin_limit_adaptive`: scales a zone's limit by its controller's output.

use std::io;
use std::sync::Arc;

use crate::admission::check_state::CheckState;
use crate::admission::stages::Stages;
use crate::admission::zone::Hook;
use crate::config::{AdaptiveSpec, LoadSource};
use crate::limiter::Rule;
use crate::limiter::adaptive::{ControllerState, SharedController};
use crate::store::Shared;

#[derive(Clone)]
pub struct AdaptiveLimit {
    pub spec: AdaptiveSpec,
    state: Arc<Shared<ControllerState>>,
}

impl AdaptiveLimit {
    /// `previous` is the same zone's limit before a reload, whose controller state is kept.
    pub fn new(spec: AdaptiveSpec, previous: Option<&Self>) -> io::Result<Self> {
        let state = match previous {
            Some(previous) => Arc::clone(&previous.state),
            None => Arc::new(Shared::new()?),
        };
        Ok(Self { spec, state })
    }

    pub fn controller(&self) -> SharedController<'_> {
        SharedController::new(&self.spec.policy, &self.state)
    }

    pub fn load_header(&self) -> Option<&str> {
        match &self.spec.load {
            Some(LoadSource::Header(name)) => Some(name),
            Some(LoadSource::Probe(..)) | None => None,
        }
    }

    pub fn scale_rule(&self, rule: Rule) -> Rule {
        match self.controller().scale() {
            1.0 => rule,
            scale => rule.with_scale(scale),
        }
    }
}

impl Hook for AdaptiveLimit {
    fn get_stages(&self) -> Stages {
        Stages::ADJUST_RULE
    }

    fn adjust_rule(&self, check: &mut CheckState) {
        check.rule = self.scale_rule(check.rule);
    }
}
