//! Parses directive arguments into validated values. Each error message states how to fix it.

mod address;
mod api;
mod ban;
mod bandwidth;
pub mod billing;
mod error;
mod fleet;
mod gate;
mod guard;
mod key;
mod limit;
mod meter;
mod numbers;
mod params;
mod secret;
mod settings;
mod sharing;
mod tier;
mod usage;
mod values;
mod variable_graph;
mod zone;
mod zone_limit;

pub use address::{AddressKey, PrefixLengths, to_address_key};
pub use api::ApiSpec;
pub use bandwidth::{Direction, PacingSpec, parse_bandwidth_plan};
pub use error::ConfigError;
pub use fleet::{RedisSpec, Topology};
pub use gate::{
    AdaptiveSpec, BackoffSpec, LoadFormat, LoadSource, QueueSpec, RetrySpec, StalePolicy,
};
pub use guard::{Guard, GuardTarget};
pub use key::{
    ADDRESS_KEY_PREFIX, KeyFormat, KeySource, KeySpec, Normalization, ParameterKind,
    is_set_after_limits, iter_variable_names, parse_single_variable,
};
pub use limit::{Cost, LimitSpec};
pub use meter::{MeterSpec, parse_price};
pub use numbers::{
    ParsedValue, parse_anchor, parse_burst, parse_cost, parse_final_cost, parse_plan,
    parse_priority, parse_weight,
};
pub use params::{Param, Params};
pub use secret::extract_secret;
pub use settings::{HeaderDraft, HeaderStyle, LogLevel, parse_status, parse_switch};
pub use sharing::{FallbackSpec, SharingSpec};
pub use tier::Tier;
pub use usage::UsageSpec;
pub use values::{DisplayDuration, Rate};
pub use variable_graph::VariableGraph;
pub use zone::{ResolvedZone, ZoneSpec};
pub use zone_limit::ZoneLimit;
