//! System tests of the module in nginx, and of the command. `make test` builds their prerequisites.

#[cfg(feature = "server")]
mod admission;
mod allocations;
mod bandwidth;
mod bans;
mod capabilities;
mod clients;
mod combinations;
#[cfg(feature = "cli")]
mod command;
mod core;
mod docs;
#[cfg(feature = "server")]
mod fleet;
mod fuzz;
mod gate;
mod harness;
mod http3;
mod language_models;
mod lua;
mod metering;
mod monitoring;
mod nginx_mainline;
mod packaging;
mod scripts;
mod soak;
mod state;
mod stream;
mod upgrade;
mod websocket;
