//! The nginx-independent part of the status API: access control, queries and the status page.

mod access;
mod bandwidth;
mod billing;
mod dispatch;
mod error;
mod key_call;
mod key_selector;
mod lists;
mod lookup;
mod page;
mod query;
mod target;

pub use access::{AccessPolicy, Caller, UNPROTECTED_WRITES_MESSAGE};
pub use dispatch::execute_query;
pub use error::HttpError;
pub use page::{build_content_security_policy, render_page};
pub use query::{Action, Query};
pub use target::{AppliedLimit, TargetZone};

/// The maximum request body size. It fits the hex encoding of the longest key that nginx's default
/// header buffers accept.
pub const MAX_BODY_BYTES: usize = 32 << 10;
