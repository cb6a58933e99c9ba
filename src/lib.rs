//! An exact, fast rate limiter for nginx and OpenResty.
//!
//! `docs/architecture.md` says how the modules fit together.

#[cfg(feature = "server")]
pub mod admission;
#[cfg(feature = "server")]
pub mod api;
#[cfg(feature = "server")]
mod background;
pub mod config;
pub mod crypto;
#[cfg(feature = "server")]
pub mod fleet;
pub mod limiter;
pub mod meter;
pub mod metrics;
#[cfg(feature = "nginx")]
mod nginx;
pub mod reason;
pub mod shareable;
pub mod store;
#[cfg(feature = "server")]
pub mod websocket;
