//! Adds headers to one response, and exposes them to pages on other origins.

use crate::nginx::sys::request::Request;

pub struct AddedHeaders {
    request: Request,
    /// The value of `Access-Control-Expose-Headers`. `None` unless the request has `Origin`.
    exposed_names: Option<Vec<u8>>,
}

/// Each method returns `None` if an allocation fails.
impl AddedHeaders {
    #[inline]
    pub fn new(request: Request) -> Self {
        let exposed_names = request.find_header("Origin").map(|_| Vec::new());
        Self {
            request,
            exposed_names,
        }
    }

    pub fn add(&mut self, name: &'static str, parts: &[&[u8]]) -> Option<()> {
        self.expose(name);
        self.request.add_header(name, parts)
    }

    #[inline]
    pub fn add_static(&mut self, name: &'static str, value: &'static str) -> Option<()> {
        self.expose(name);
        self.request.add_static_header(name, value)
    }

    #[inline]
    pub fn add_number(&mut self, name: &'static str, number: u64) -> Option<()> {
        self.expose(name);
        self.request.add_number_header(name, number)
    }

    #[inline]
    pub fn expose(&mut self, name: &str) {
        #[cold]
        fn append_name(names: &mut Vec<u8>, name: &str) {
            let separator = if names.is_empty() { "" } else { ", " };
            names.extend(separator.bytes().chain(name.bytes()));
        }
        if let Some(names) = &mut self.exposed_names {
            append_name(names, name);
        }
    }

    /// A browser merges this `Access-Control-Expose-Headers` line with any other.
    #[inline]
    pub fn finish(self) -> Option<()> {
        match self.exposed_names.filter(|names| !names.is_empty()) {
            Some(names) => (self.request).add_header("Access-Control-Expose-Headers", &[&names]),
            None => Some(()),
        }
    }
}
