//! Thin adapters between nginx's hooks and [`crate::admission`].

pub mod api;
pub mod bandwidth;
mod body_limits;
mod client;
pub mod deferred_return;
pub mod gate;
pub mod headers;
pub mod key_headers;
mod keys;
mod lua;
mod lua_bans;
pub mod meter;
mod pending_response;
pub mod phases;
mod realip_hint;
mod refusal;
mod requester;
pub mod settle;
pub mod state;
pub mod usage;
pub mod variables;
pub mod websocket;

use super::adapter::{limits, log};
