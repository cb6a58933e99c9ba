//! The variables that zones use as keys, and the requests that set them.

use std::net::Ipv4Addr;

use testbed::batch::Batch;

use crate::keys::format_key;

/// Defines the variables of [`KeyKind::get_variable`], in the `http` block.
pub const KEY_DIRECTIVES: &str = "
origin_limit_key $header_key header=X-Api-Key;
origin_limit_key $bearer_key bearer;
origin_limit_key $address_key address;
";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyKind {
    BinaryAddress,
    /// A query string of 8 bytes.
    Query,
    /// An API key of 40 bytes.
    Header,
    /// An API key and the URI, concatenated.
    Composite,
    /// `origin_limit_key ... address`.
    ModuleAddress,
    /// `origin_limit_key ... header=X-Api-Key`.
    ModuleHeader,
    /// `origin_limit_key ... bearer`.
    ModuleBearer,
}

impl KeyKind {
    pub const ALL: [Self; 7] = [
        Self::BinaryAddress,
        Self::Query,
        Self::Header,
        Self::Composite,
        Self::ModuleAddress,
        Self::ModuleHeader,
        Self::ModuleBearer,
    ];

    pub fn get_name(self) -> &'static str {
        match self {
            Self::BinaryAddress => "ip",
            Self::Query => "args",
            Self::Header => "header",
            Self::Composite => "header+uri",
            Self::ModuleAddress => "key:address",
            Self::ModuleHeader => "key:header",
            Self::ModuleBearer => "key:bearer",
        }
    }

    /// The key in an `origin_limit_zone`.
    pub fn get_variable(self) -> &'static str {
        match self {
            Self::ModuleAddress => "$address_key",
            Self::ModuleHeader => "$header_key",
            Self::ModuleBearer => "$bearer_key",
            _ => self.get_builtin_variable(),
        }
    }

    /// The cheapest of nginx's own variables that distinguishes the same clients.
    pub fn get_builtin_variable(self) -> &'static str {
        match self {
            Self::BinaryAddress | Self::ModuleAddress => "$binary_remote_addr",
            Self::Query => "$args",
            Self::Header | Self::ModuleHeader => "$http_x_api_key",
            Self::Composite => "$http_x_api_key$uri",
            Self::ModuleBearer => "$http_authorization",
        }
    }
}

/// The method and the key fields of the requests of one measurement.
pub struct RequestTemplate {
    method: &'static str,
    has_query: bool,
    has_address: bool,
    has_api_key: bool,
    has_token: bool,
}

impl RequestTemplate {
    /// With a `key_count` of 1 the address is the connection's, and otherwise `X-Real-IP`.
    pub fn new(method: &'static str, keys: &[KeyKind], key_count: usize) -> Self {
        let reads_variable =
            |name| (keys.iter()).any(|key| key.get_builtin_variable().starts_with(name));
        Self {
            method,
            has_query: reads_variable("$args"),
            has_address: reads_variable("$binary_remote_addr") && key_count > 1,
            has_api_key: reads_variable("$http_x_api_key"),
            has_token: reads_variable("$http_authorization"),
        }
    }

    pub fn needs_realip(&self) -> bool {
        self.has_address
    }

    pub fn format_request(&self, host: &str, key_index: usize) -> Vec<u8> {
        let mut request = Vec::with_capacity(256);
        let mut append = |parts: &[&[u8]]| parts.iter().for_each(|&part| request.extend(part));
        append(&[self.method.as_bytes(), b" /"]);
        if self.has_query {
            append(&[b"?", &format_key(key_index, 8)]);
        }
        append(&[b" HTTP/1.1\r\nHost: ", host.as_bytes()]);
        if self.has_address {
            let address = Ipv4Addr::from_bits(10 << 24 | key_index as u32);
            append(&[b"\r\nX-Real-IP: ", address.to_string().as_bytes()]);
        }
        if self.has_api_key {
            append(&[b"\r\nX-Api-Key: ", &format_key(key_index, 40)]);
        }
        if self.has_token {
            append(&[b"\r\nAuthorization: Bearer ", &format_key(key_index, 40)]);
        }
        append(&[b"\r\n\r\n"]);
        request
    }

    pub fn build_batch(&self, host: &str, key_indices: &[usize]) -> Batch {
        Batch::from_requests((key_indices.iter()).map(|&index| self.format_request(host, index)))
    }
}
