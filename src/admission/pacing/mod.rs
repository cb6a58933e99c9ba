//! `bandwidth=`: paces transfers against a zone's bucket, local or in Redis.
//!
//! A transfer has one [`Flow`] per zone and direction. It calls [`Flow::poll_credit`] before each
//! read or write, [`Flow::spend_credit`] after it, and [`Flow::finish`] at its end.

mod flow;
mod key;
mod scheduler;
#[cfg(test)]
mod tests;

pub use flow::Flow;
pub use key::Banned;
pub use scheduler::Scheduler;
