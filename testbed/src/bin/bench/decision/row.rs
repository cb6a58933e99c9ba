//! The description of a benchmarked location, independent of the module that implements it.

use std::fmt::{self, Display, Formatter};

use super::key::KeyKind;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LimitKind {
    /// `quota=N` with this `window=`.
    Window(&'static str),
    /// `quota=N period=month`.
    Calendar,
    Rate,
    Concurrency,
    /// `guards=` on the zone with this index in the row.
    Guard(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cost {
    /// No `cost=`: one permit.
    Default,
    /// `cost=` with [`EXPLICIT_COST`].
    Constant,
    /// `cost=$variable`, which a `map` sets to [`EXPLICIT_COST`].
    Mapped,
}

pub const EXPLICIT_COST: usize = 3;

#[derive(Clone, Copy)]
pub struct Zone {
    pub kind: LimitKind,
    pub key: KeyKind,
    pub is_origin: bool,
    /// The limit comes from a `map` of the key.
    pub has_plan: bool,
    pub cost: Cost,
    /// The value of the `settle=` variable.
    pub final_cost: Option<usize>,
    pub has_ban: bool,
    pub has_state_file: bool,
}

impl Zone {
    /// An edge zone with no optional parameter.
    pub fn new(kind: LimitKind, key: KeyKind) -> Self {
        Self {
            kind,
            key,
            is_origin: false,
            has_plan: false,
            cost: Cost::Default,
            final_cost: None,
            has_ban: false,
            has_state_file: false,
        }
    }

    pub fn with_origin_tier(self) -> Self {
        Self {
            is_origin: true,
            ..self
        }
    }

    pub fn get_reserved_cost(&self) -> usize {
        match self.cost {
            Cost::Default => 1,
            Cost::Constant | Cost::Mapped => EXPLICIT_COST,
        }
    }
}

impl Display for Zone {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        let kind = match self.kind {
            LimitKind::Window(window) => &format!("quota/{window}"),
            LimitKind::Calendar => "calendar",
            LimitKind::Rate => "rate",
            LimitKind::Concurrency => "concurrency",
            LimitKind::Guard(_) => "guards",
        };
        let settle = format!("settle={}", self.final_cost.unwrap_or_default());
        let parameters = [
            (true, self.key.get_name()),
            (self.is_origin, "origin"),
            (self.has_plan, "plan"),
            (self.cost == Cost::Constant, "cost"),
            (self.cost == Cost::Mapped, "$cost"),
            (self.final_cost.is_some(), &settle),
            (self.has_ban, "ban"),
            (self.has_state_file, "state"),
        ];
        let enabled = parameters.iter().filter(|(is_enabled, _)| *is_enabled);
        let names = Vec::from_iter(enabled.map(|&(_, name)| name));
        write!(formatter, "{kind}({})", names.join(" "))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scenario {
    /// Every request is admitted.
    Admitted,
    /// Every request is refused, and its total CPU time is compared.
    Refused { is_logged: bool },
    /// Every decision is a refusal, and every response is that of an admitted request.
    DryRun,
    /// Every request is admitted by a call from `access_by_lua_block`, on Debian's nginx.
    Lua,
    /// nginx's own modules on both sides, so a ratio's distance from 1 is measurement error.
    Control,
}

#[derive(Clone)]
pub struct Row {
    pub name: String,
    pub zones: Vec<Zone>,
    pub scenario: Scenario,
    /// How many of the limiter's variables the access log has. With 0 there is no access log.
    pub log_variable_count: usize,
    pub zone_size: &'static str,
    pub worker_count: usize,
    /// Keys that the API bans in the first zone before the measurement.
    pub banned_keys: Vec<String>,
}

impl Row {
    pub fn new(name: &str, zones: &[Zone]) -> Self {
        Self {
            name: name.to_owned(),
            zones: zones.to_vec(),
            scenario: Scenario::Admitted,
            log_variable_count: 0,
            zone_size: "16m",
            worker_count: 1,
            banned_keys: Vec::new(),
        }
    }

    pub fn with_scenario(self, scenario: Scenario) -> Self {
        Self { scenario, ..self }
    }

    pub fn exceeds_limit(&self) -> bool {
        matches!(self.scenario, Scenario::Refused { .. } | Scenario::DryRun)
    }

    pub fn has_only_concurrency_zones(&self) -> bool {
        (self.zones.iter()).all(|zone| zone.kind == LimitKind::Concurrency)
    }

    pub fn format_zones(&self) -> String {
        let zones = Vec::from_iter(self.zones.iter().map(Zone::to_string)).join(", ");
        match self.log_variable_count {
            0 => zones,
            count => format!("{zones}; log({count})"),
        }
    }
}
