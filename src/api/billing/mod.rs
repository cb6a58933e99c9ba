//! The actions of a billing zone: `usage`, `credit` and `set_usage`.

mod credit;
mod rows;
mod set_usage;
mod usage;

pub(super) use credit::add_credit;
pub(super) use set_usage::{set_usage, set_usage_batch};
pub(super) use usage::list_usage;
