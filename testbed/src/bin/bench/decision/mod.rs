//! The CPU cost of local zones, compared with the limiters of nginx and HAProxy.

mod config;
mod haproxy;
mod key;
mod matrix;
mod measurement;
mod profiling;
mod row;
mod rows;
mod special_cases;

pub use haproxy::run_haproxy_comparison;
pub use matrix::{Options, run_matrix};
pub use special_cases::run_special_cases;
