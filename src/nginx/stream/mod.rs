//! The adapter between nginx's `stream` block and [`crate::admission`].

mod bandwidth;
mod client;
mod conf;
mod directives;
pub mod module;
mod phases;
mod state;
