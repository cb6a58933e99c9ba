//! Measures the usage of language model APIs from request and response bodies.
//!
//! It is safe Rust without nginx or I/O. All parsers accept their input in chunks of any size, and
//! use constant memory.
//!
//! 1. [`Endpoint::classify`] identifies the API from the request's path.
//! 2. [`RequestScanner`] reads the request body, and returns a [`RequestSummary`].
//! 3. [`ResponseFilter`] reads the response body, and decides which bytes the client receives.
//! 4. [`Exchange::get_final_usage`] selects the usage to charge.
//! 5. [`Meter::get_cost`] converts a [`Usage`] to permits.

mod endpoint;
mod events;
mod exchange;
mod filter;
mod json;
mod price;
mod prompt;
mod refusal;
mod report;
mod request;
mod request_schema;
mod template;
#[cfg(test)]
mod tests;
mod usage;

pub use endpoint::{Api, Endpoint};
pub use exchange::Exchange;
pub use filter::{ResponseFilter, Segment};
pub use price::{Price, PriceTable};
pub use refusal::{ApiError, format_rate_limit_headers};
pub use request::{BodyEdit, RequestScanner, RequestSummary};
pub use usage::{Meter, Usage};
