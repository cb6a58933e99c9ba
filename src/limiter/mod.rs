//! The limiting algorithms and the table that stores their state.
//!
//! This module does not depend on nginx, read a clock or perform I/O: `now` is an argument and
//! memory is borrowed. Every update is one compare-and-swap, so processes share a zone without a
//! lock.

pub mod adaptive;
mod algorithm;
mod atomics;
pub mod backoff;
pub mod bans;
pub mod billing;
mod bucket;
mod calendar;
mod decision;
mod direct;
mod entry;
mod histogram;
mod holder;
mod insertion;
mod key;
mod key_name;
mod lock;
mod metering;
pub mod pacing;
mod permits;
pub mod queue;
mod reservation;
mod resets;
mod rule;
mod scan;
mod slots;
mod table;
mod tags;
mod time;
pub mod top;
mod window;

pub use algorithm::{Algorithm, Reservation};
pub use bucket::Bucket;
pub use calendar::{Calendar, CalendarUnit, Schedule};
pub use decision::Limiter;
pub use entry::Ring;
pub use histogram::Histogram;
pub use holder::{HolderRegistry, SlotHandle, SlotHolder};
pub use key::{Fingerprint, Secret};
pub use key_name::{KeyName, MAX_LABEL_LEN};
pub use lock::{Lock, LockGuard, LockHost};
pub use permits::{Decision, Permits, Usage, saturate_to_u32};
pub use reservation::{Lookup, PreparedUpdate};
pub use rule::{Rule, RuleKind};
pub use slots::Slots;
pub use table::{Table, TableCounters, TableParts};
pub use tags::{SetTags, WAYS};
pub use time::{DAY, HOUR, MINUTE, Millis, SECOND};
pub use window::Window;
