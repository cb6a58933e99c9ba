//! The nginx integration. Each module imports only those listed below it:
//!
//! - `module` and `directives` register the callbacks with nginx.
//! - `http` adapts requests, upstreams, the API and Lua to [`crate::admission`].
//! - `stream` adapts TCP and UDP sessions to it. Neither imports the other.
//! - `adapter` holds what those two share.
//! - `pacing` applies `bandwidth=` to a connection's reads and writes.
//! - `runtime` runs a worker's timers and Redis connections.
//! - `conf` parses directives, and merges the blocks.
//! - `registry` owns the zones and Redis servers, and migrates their state at a reload.
//! - `sys` wraps nginx's API, and has no limiter logic.
//!
//! All of it runs on nginx's main thread. `&'static` here means the lifetime of the configuration,
//! which outlives every request and timer that was started under it.
#![allow(unsafe_code)]

mod adapter;
mod conf;
mod directives;
mod http;
mod module;
mod pacing;
mod registry;
mod runtime;
mod stream;
mod sys;
