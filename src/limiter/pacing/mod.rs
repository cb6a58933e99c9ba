//! Pacing: divides a key's bandwidth among its flows. A flow is one direction of one transfer.

mod bandwidth;
mod flow_group;

pub use bandwidth::Bandwidth;
pub use flow_group::{FlowGroup, LOCAL_ROUND_MS, REDIS_ROUND_MS};
