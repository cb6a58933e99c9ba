//! The module's configuration: parsed directives, their compiled variables, and inheritance.

pub mod api;
pub mod auth_request;
pub mod bandwidth_limit;
pub mod key;
pub mod limit;
pub mod main_conf;
pub mod meters;
pub mod scope;
pub mod server;
pub mod settings;
pub mod upstream;
pub mod upstream_block;
pub mod usage;
pub mod zone;
pub mod zones;
