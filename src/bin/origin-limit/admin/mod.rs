//! The commands that call a node's `origin_limit_api`.

pub mod bans;
pub mod export;
pub mod import;
pub mod key;
mod key_report;
mod node;
mod secret;
mod spreadsheet;
pub mod top;
