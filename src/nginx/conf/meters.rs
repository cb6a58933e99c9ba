//! The configuration that all limits with `meter=` share.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use crate::config::{ConfigError, parse_price};
use crate::meter::{Meter, PriceTable};
use crate::metrics::ModelCounters;
use crate::nginx::sys::parser::{ConfigFailure, SourceLocation};
use crate::store::Shared;

#[derive(Default)]
pub struct Meters {
    pub prices: PriceTable,
    /// Whether any limit has `meter=messages`.
    pub has_message_limits: Cell<bool>,
    /// Set if any limit has another `meter=`.
    counters: OnceCell<Rc<Shared<ModelCounters>>>,
    previous_counters: Option<Rc<Shared<ModelCounters>>>,
}

impl Meters {
    pub fn parse_price(&mut self, arguments: &[&str]) -> Result<(), ConfigFailure> {
        let (pattern, price) = parse_price(arguments)?;
        match self.prices.insert(pattern, price) {
            true => Ok(()),
            false => Err(ConfigError::Duplicate(format!("origin_limit_price {pattern}")).into()),
        }
    }

    /// Continues the counters of the configuration before a reload.
    pub fn inherit_counters(&mut self, previous: &Self) {
        self.previous_counters = previous.counters.get().cloned();
    }

    /// Registers the limit at `location`.
    pub fn add_limit(&self, meter: Meter, location: &SourceLocation) -> Result<(), ConfigFailure> {
        if meter == Meter::Price && self.prices.is_empty() {
            return Err(
                location.attach_to_error("meter=price has no prices: add origin_limit_price")
            );
        }
        if self.counters.get().is_none() {
            let counters = match &self.previous_counters {
                Some(counters) => Rc::clone(counters),
                None => Rc::new(Shared::new().map_err(|error| location.attach_to_error(error))?),
            };
            self.counters.get_or_init(|| counters);
        }
        Ok(())
    }

    /// Returns `None` if no limit has `meter=`.
    pub fn get_counters(&self) -> Option<&ModelCounters> {
        self.counters.get().map(|counters| &***counters)
    }
}
