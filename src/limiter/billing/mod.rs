//! The rows of a billing zone: each key's usage in the current and the previous calendar period.
//!
//! A known key with an unchanged plan is charged by one compare-and-swap (`charging`). Every other
//! change runs under a lock with a redo journal (`journal`), so it is atomic even if its process is
//! killed. `now` is Unix time in this module.

mod allocation;
mod charging;
mod encoding;
mod hints;
mod journal;
mod merging;
mod retention;
mod row;
mod rows;
mod table_import;

pub use charging::{Receipt, Request, RowKey};
pub use encoding::{ColdRow, HotRow, IMAGE_WORDS, ReplicationRow, Summary};
pub use row::{MAX_CREDIT, MAX_USAGE, PeriodUsage, Plan, Row};
pub use rows::{Host, Rows, RowsHeader, RowsLayout, RowsParts, compute_credit_id};
