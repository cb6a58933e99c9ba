//! Wrappers around nginx's requests, pools, variables, logs and timers.

pub mod accessors;
pub mod body;
pub mod client;
pub mod commands;
pub mod log;
pub mod output;
pub mod parking;
pub mod parser;
pub mod pause;
pub mod pool;
pub mod process;
pub mod request;
pub mod session_pause;
pub mod status;
pub mod stream;
pub mod timer;
pub mod value;
pub mod waker;
pub mod wakeup;
