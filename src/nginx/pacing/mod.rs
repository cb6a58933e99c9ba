//! Applies `bandwidth=` to a connection of any protocol, by replacing its I/O functions.

mod chain;
mod io;
mod lane;
mod pacer;

pub use chain::count_bytes;
pub use pacer::Pacer;
