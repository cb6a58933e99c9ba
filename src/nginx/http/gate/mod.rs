//! `origin_limit` in `upstream` blocks. `hooks` wraps the balancer's callbacks, `peer` holds their
//! shared state, and `client` adapts the request to [`crate::admission::gate`].

mod client;
mod hooks;
mod keepalive;
mod peer;

pub use hooks::{handle_response_header, init_peer};
