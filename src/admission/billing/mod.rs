//! A billing zone's operations: row reads and writes, listings, `notify=` and logged charges. Each
//! works locally and through Redis.

mod listing;
mod logged_charges;
mod notifications;
mod peek;
mod updates;

pub use logged_charges::LoggedCharges;
pub use notifications::Notifications;
pub use peek::peek_checks;
pub use updates::{PendingUpdate, RowTerms, RowUpdate, find_anchor};
