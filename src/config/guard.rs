//! Derives or validates an edge limit, so that it never refuses a client within the published
//! limit.

use super::{ConfigError, Param, Rate};
use crate::limiter::Window;

/// An edge limit above this multiple of the derived limit causes a warning, as it is never reached.
const EXCESSIVE_LIMIT_FACTOR: f64 = 10.0;

/// The value of `guards=`: the published limit that an edge zone protects.
#[derive(Clone, Debug, PartialEq)]
pub enum GuardTarget {
    Zone(String),
    Rate(Rate),
}

impl GuardTarget {
    pub(super) fn parse(param: Param) -> Result<Self, ConfigError> {
        match param.value {
            "" => Err(param
                .create_invalid_value_error("the name of a quota= zone, or a rate such as 100r/m")),
            rate if rate.contains('/') => param.parse_rate().map(Self::Rate),
            name => Ok(Self::Zone(name.to_owned())),
        }
    }
}

/// The parameters that determine the traffic that an edge must admit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Guard {
    pub published: Rate,
    pub keys_per_ip: u32,
    pub burst_factor: f64,
}

impl Guard {
    pub const DEFAULT_BURST_FACTOR: f64 = 2.0;

    /// Returns the edge limit, `published * keys_per_ip * burst_factor`, over the published window.
    pub fn derive_edge_limit(&self) -> Result<Rate, ConfigError> {
        let requests = self.derive_limit_for_period(self.published.period);
        if requests > f64::from(Window::MAX_LIMIT) {
            return Err(ConfigError::conflict(
                format_args!(
                    "{} comes to {requests}, over {}",
                    self.format_formula(),
                    Window::MAX_LIMIT
                ),
                "lower keys_per_ip= or burst_factor=",
            ));
        }
        Ok(Rate {
            requests: requests as u32,
            ..self.published
        })
    }

    /// Validates the sustained limit `edge`, configured as `name=edge`. Returns a warning if it is
    /// too high.
    pub fn check_rate(&self, name: &str, edge: Rate) -> Result<Option<String>, ConfigError> {
        let required = u64::from(self.published.requests) * u64::from(self.keys_per_ip);
        let edge_scaled = u128::from(edge.requests) * u128::from(self.published.period);
        let recommended = Rate {
            requests: self.derive_limit_for_period(edge.period) as u32,
            ..edge
        };
        if edge_scaled < u128::from(required) * u128::from(edge.period) {
            let required = Rate {
                requests: required.min(u32::MAX.into()) as u32,
                ..self.published
            };
            return Err(ConfigError::conflict(
                format_args!(
                    "{name}={edge} would refuse compliant clients, who may send {} x {} keys = {required}",
                    self.published, self.keys_per_ip
                ),
                format_args!("use {name}={recommended} ({})", self.format_formula()),
            ));
        }
        let is_excessive = edge.scale_to_period(self.published.period)
            > EXCESSIVE_LIMIT_FACTOR * self.derive_limit_for_period(self.published.period);
        Ok(is_excessive.then(|| {
            format!(
                "{name}={edge} is over ten times {} = {recommended}, so this edge never engages",
                self.format_formula()
            )
        }))
    }

    /// Validates that `burst_capacity` admits one client's whole published quota at once.
    /// `format_setting` formats the parameter that sets a given capacity, for the error message.
    pub fn check_burst(
        &self,
        burst_capacity: u32,
        format_setting: impl Fn(u32) -> String,
    ) -> Result<(), ConfigError> {
        if burst_capacity >= self.published.requests {
            return Ok(());
        }
        let recommended =
            ceil_with_tolerance(f64::from(self.published.requests) * self.burst_factor) as u32;
        Err(ConfigError::conflict(
            format_args!(
                "the edge admits {burst_capacity} at once, but a client within {} may send {} at once",
                self.published, self.published.requests
            ),
            format_args!(
                "use {} ({} x {})",
                format_setting(recommended),
                self.published.requests,
                self.burst_factor
            ),
        ))
    }

    fn derive_limit_for_period(&self, period_ms: u64) -> f64 {
        ceil_with_tolerance(
            self.published.scale_to_period(period_ms)
                * f64::from(self.keys_per_ip)
                * self.burst_factor,
        )
    }

    fn format_formula(&self) -> String {
        format!(
            "{} x {} keys x {}",
            self.published, self.keys_per_ip, self.burst_factor
        )
    }
}

/// Rounds `value` up, ignoring floating-point error such as that in `100.0 * 1.1`.
fn ceil_with_tolerance(value: f64) -> f64 {
    (value * (1.0 - 1e-12)).ceil()
}
