//! Applies `meter=` to a request. The functions are in the order of the request's lifecycle.
//!
//! 1. [`scan_upload`] scans the request body, and [`activate`] makes the backend report its usage.
//! 2. [`reserve`] sets the cost of each check.
//! 3. The filters of [`install_filters`] scan the response, and charge a stream as it grows.
//! 4. [`settle`] charges the final usage.

mod charges;
mod filters;
mod request;
mod responses;
mod state;

pub use charges::{refund_earlier_tries, reserve, settle};
pub use filters::install_filters;
pub use request::{activate, activate_at_gate, get_model, get_usage, scan_upload};
pub use responses::{add_api_headers, format_refusal};
