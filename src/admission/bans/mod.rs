//! Bans and overrides: their storage, their effect on a check, and their replication in a fleet.

mod changes;
mod enforcement;
mod replication;

pub use changes::Change;
pub(super) use enforcement::refuse_as_banned;
pub use replication::PendingPublication;
