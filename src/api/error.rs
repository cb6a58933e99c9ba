//! The API's error responses.

use std::borrow::Cow;

/// An error response. `message` never includes the request, which may contain a key.
#[derive(Debug, PartialEq, Eq)]
pub struct HttpError {
    pub status: u16,
    pub message: Cow<'static, str>,
}

impl HttpError {
    pub const fn new(status: u16, message: &'static str) -> Self {
        let message = Cow::Borrowed(message);
        Self { status, message }
    }

    pub const fn bad_request(message: &'static str) -> Self {
        Self::new(400, message)
    }

    pub fn from_message(status: u16, message: String) -> Self {
        let message = message.into();
        Self { status, message }
    }
}
