//! An `origin_limit` directive on a `bandwidth=` zone.

use super::limit::Limit;
use super::settings::Settings;
use super::zones::Zones;
use crate::admission::{CheckTemplate, DryRun};
use crate::config::{PacingSpec, Tier};
use crate::nginx::sys::parser::ConfigFailure;

pub struct BandwidthLimit {
    pub spec: PacingSpec,
    /// The phase in which its variables are evaluated.
    pub tier: Tier,
    /// The limit that refuses a banned, missing or ambiguous key. It is an edge limit, because it
    /// has no quota to report in the response.
    pub admission: Limit,
}

impl BandwidthLimit {
    pub fn select_from(limits: &[Limit], settings: &Settings) -> Vec<Self> {
        let block_dry_run = match settings.is_dry_run() {
            true => DryRun::Block,
            false => DryRun::Off,
        };
        let convert = |limit: &Limit| {
            let dry_run = limit.template.dry_run.max(block_dry_run);
            Some(Self {
                spec: limit.build_pacing()?,
                tier: limit.template.tier,
                admission: Limit {
                    has_rule_variables: false,
                    template: CheckTemplate::new(limit.template.zone, None, Tier::Edge, dry_run),
                    ..*limit
                },
            })
        };
        limits.iter().filter_map(convert).collect()
    }
}

impl Limit {
    /// Returns `None` unless the zone has `bandwidth=`.
    pub fn build_pacing(&self) -> Option<PacingSpec> {
        self.declared.spec.build_pacing(&self.zone.resolved).ok()?
    }

    /// Returns `self`, unless it applies a bandwidth where none can be applied.
    pub(super) fn check_bandwidth(self, zones: &Zones) -> Result<Self, ConfigFailure> {
        let problem = match self.build_pacing() {
            Some(_) if self.template.tier == Tier::Upstream => {
                "paces clients: apply it in a server or a location"
            }
            Some(_) if self.needs_body(zones) => {
                "applies before the request body is read: use a key without field="
            }
            _ => return Ok(self),
        };
        let zone_name = self.zone.name();
        let message = format_args!("zone \"{zone_name}\" has bandwidth=, which {problem}");
        Err(self.declared.location.attach_to_error(message))
    }
}
