//! Limits on the fetches that go to a backend.

mod block_reason;
mod client;
mod fetch;
mod grpc;
mod refund;
mod settings;
#[cfg(test)]
mod tests;
mod waiters;

pub use client::{Client, ExpiredCopy, FetchEvent};
pub use fetch::{Fetch, Step};
pub use grpc::GrpcStatus;
pub use settings::{Gate, GateQueue};
pub use waiters::Waiters;
