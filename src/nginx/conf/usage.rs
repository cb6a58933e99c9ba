//! One `origin_limit_usage` directive.

use super::zone::Zone;
use super::zones::Zones;
use crate::config::UsageSpec;
use crate::nginx::sys::parser::{ConfigFailure, SourceLocation};

pub struct Usage {
    spec: UsageSpec,
    location: SourceLocation,
}

impl Usage {
    pub fn new(spec: UsageSpec, location: SourceLocation) -> Self {
        Self { spec, location }
    }

    pub fn resolve(&self, zones: &'static Zones) -> Result<Vec<&'static Zone>, ConfigFailure> {
        (self
            .spec
            .zones
            .iter()
            .map(|name| match zones.resolve_name(name, &self.location)? {
                zone if zone.resolved.bandwidth.is_none() => Ok(zone),
                _ => Err(self.location.attach_to_error(format_args!(
                    "zone \"{name}\" has bandwidth=, which has no usage to report: remove it"
                ))),
            }))
        .collect()
    }
}
