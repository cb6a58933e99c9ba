//! A worker's background tasks, which run from timers outside request processing.

mod adaptive;
mod lifecycle;
mod pacing;
mod probe;
mod redis;
mod waiters;
mod worker;

pub use adaptive::step_adaptive_limits;
pub use lifecycle::{start_worker, stop_worker};
pub use pacing::get_pacing_scheduler;
pub use worker::{OwnedAdmission, Worker};
