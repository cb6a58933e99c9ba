//! `origin_limit_metrics` and `origin_limit_api`: content handlers that describe the zones.

mod body;
mod call;
mod caller;
mod handlers;
mod reply;
mod snapshot;

pub use handlers::{keep_bodies_in_memory, parse_api, parse_metrics};
