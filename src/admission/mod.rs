//! Admission policy: decides whether a request may proceed, on top of the limiter, the fleet and
//! the gate's queue.
//!
//! It is safe Rust without nginx. Time and wake-ups come from an [`EventLoop`]. `&'static` means
//! "for the lifetime of the configuration", which outlives its requests.
//!
//! A caller creates one [`Check`] per limit, and calls these methods in order:
//!
//! 1. [`Admission::add`] or [`Admission::add_key`] for each check of a transaction.
//! 2. [`Admission::submit`], which sends the calls to Redis, if any.
//! 3. [`Admission::poll`] until it is ready. All checks of the transaction are charged, or none.
//! 4. [`Admission::count`], which updates the metrics and runs the zones' [`Hook`]s.
//! 5. Optionally: further transactions, [`Admission::refund`] or [`Check::settle`].
//! 6. [`Admission::finish`], which releases slots and cancels unanswered calls.
//!
//! [`Admission::decide`] runs steps 2 to 4.
//!
//! [`RequestState`] holds the admissions of a request, and [`gate::Fetch`] that of a fetch.

mod backend;
mod backoff;
mod bans;
pub mod billing;
mod cause;
mod check;
mod check_list;
mod check_state;
mod check_template;
pub mod credential;
mod event_loop;
mod fleet;
pub mod gate;
mod hooks;
mod increments;
mod key_id;
mod key_names;
mod messages;
mod outcome;
pub mod pacing;
mod request_state;
mod stages;
#[cfg(test)]
mod test_zone;
mod transaction;
mod zone;
mod zone_table;

pub use bans::{Change, PendingPublication};
pub use cause::Cause;
pub use check::Check;
pub use check_state::{CheckState, DryRun, SettleId, Source};
pub use check_template::{CheckTemplate, Terms};
pub use event_loop::{EventLoop, PendingRetention, Process, Requester};
pub use fleet::{Fleet, FleetMember, Operation};
pub use hooks::{AdaptiveLimit, attach_default_hooks, attach_reservation_hooks};
pub use increments::Increments;
pub use key_id::KeyId;
pub use messages::{MessageLimit, MessageMeter};
pub use outcome::{Outcome, Status};
pub use request_state::{Refusal, RequestPart, RequestState};
pub use transaction::Admission;
pub use zone::{Hook, Zone};

pub use crate::reason::Reason;
