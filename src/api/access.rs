//! Access control for the API.

use std::net::IpAddr;

use ring::digest::{Digest, SHA256, digest};

use super::error::HttpError;
use crate::admission::credential::parse_bearer_token;

/// Headers whose presence shows that a request was proxied.
const PROXY_HEADERS: [&str; 6] = [
    "Forwarded",
    "Via",
    "X-Forwarded-For",
    "X-Forwarded-Host",
    "X-Forwarded-Proto",
    "X-Real-IP",
];

/// The error message for `write=on` with neither a token nor a dedicated server.
pub const UNPROTECTED_WRITES_MESSAGE: &str = "a proxy on this machine could pass anyone's calls to this server, \
    so writes are refused: add token_file=PATH, or move origin_limit_api to a server of its own with no root";

const INVALID_TOKEN: HttpError = HttpError::new(
    401,
    "send the token of token_file= as Authorization: Bearer",
);

/// The access policy of one `origin_limit_api` directive.
pub struct AccessPolicy {
    pub write: bool,
    pub remote: bool,
    /// The token's SHA-256 digest. Comparing digests keeps timing from revealing the token.
    token: Option<Digest>,
}

impl AccessPolicy {
    pub fn new(write: bool, remote: bool, token: Option<&str>) -> Self {
        let token = token.map(|token| digest(&SHA256, token.trim().as_bytes()));
        Self {
            write,
            remote,
            token,
        }
    }

    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }

    /// Whether writes require a dedicated server, because nothing else blocks proxied clients.
    pub fn requires_dedicated_server(&self) -> bool {
        self.write && !self.remote && !self.has_token()
    }

    /// Authorizes loading the status page. It needs no token, because it contains no data and must
    /// load before it can prompt for one.
    pub fn check_page(&self, caller: &Caller) -> Result<(), HttpError> {
        match self.remote || self.has_token() {
            true => Ok(()),
            false => caller.check_local(),
        }
    }

    pub fn check_read(&self, caller: &Caller) -> Result<(), HttpError> {
        if !self.is_authenticated(caller)? && !self.remote {
            let select_denial = |loopback_denial| {
                if self.has_token() {
                    INVALID_TOKEN
                } else {
                    loopback_denial
                }
            };
            caller.check_local().map_err(select_denial)?;
        }
        caller.check_same_origin()
    }

    /// Authorizes a write by a `caller` that passed `check_read`. `has_dedicated_server` is true if
    /// the `server` block serves only the API and metrics.
    pub fn check_write(
        &self,
        caller: &Caller,
        has_dedicated_server: bool,
    ) -> Result<(), HttpError> {
        if !self.write {
            Err(HttpError::new(403, "this action needs write=on"))
        } else if self.has_token() && !self.is_authenticated(caller)? {
            Err(INVALID_TOKEN)
        } else if self.requires_dedicated_server() && !has_dedicated_server {
            Err(HttpError::new(403, UNPROTECTED_WRITES_MESSAGE))
        } else {
            Ok(())
        }
    }

    /// Returns false if no token is sent or none is configured. An incorrect token is an error.
    fn is_authenticated(&self, caller: &Caller) -> Result<bool, HttpError> {
        let sent_token = (caller.find_header("Authorization"))
            .and_then(|value| parse_bearer_token(value.trim_ascii()));
        match self.token.zip(sent_token) {
            Some((token, sent_token)) if digest(&SHA256, sent_token).as_ref() != token.as_ref() => {
                Err(INVALID_TOKEN)
            }
            token_pair => Ok(token_pair.is_some()),
        }
    }
}

/// The properties of a request that access control depends on.
pub struct Caller<'a> {
    /// Whether the connection comes directly from this machine.
    pub is_direct: bool,
    /// The requested host, in lower case and without the port.
    pub host: &'a [u8],
    pub headers: Vec<(&'a [u8], &'a [u8])>,
}

impl Caller<'_> {
    /// Requires a direct loopback request. Skipped with `remote=on` or a correct token.
    fn check_local(&self) -> Result<(), HttpError> {
        if !self.is_direct
            || PROXY_HEADERS
                .iter()
                .any(|name| self.find_header(name).is_some())
        {
            return Err(HttpError::new(
                403,
                "only direct loopback connections are served without remote=on",
            ));
        }
        // Prevents DNS rebinding: a site that resolves its name to 127.0.0.1 would be same-origin.
        if !str::from_utf8(self.host).is_ok_and(is_loopback_name) {
            return Err(HttpError::new(
                403,
                "the host must be localhost or a loopback address without remote=on",
            ));
        }
        Ok(())
    }

    /// Refuses cross-origin browser requests, using `Sec-Fetch-Site` or else `Origin`.
    fn check_same_origin(&self) -> Result<(), HttpError> {
        let is_same_origin =
            match (
                self.find_header("Sec-Fetch-Site"),
                self.find_header("Origin"),
            ) {
                (Some(site), _) => site == b"same-origin" || site == b"none",
                (None, Some(origin)) => {
                    let authority = origin
                        .strip_prefix(b"http://")
                        .or(origin.strip_prefix(b"https://"));
                    authority.zip(self.find_header("Host")).is_some_and(
                        |(origin_authority, host)| origin_authority.eq_ignore_ascii_case(host),
                    )
                }
                (None, None) => true,
            };
        is_same_origin
            .then_some(())
            .ok_or(HttpError::new(403, "calls from other sites are refused"))
    }

    /// Requires `Content-Type: application/json`, which prevents CSRF: a form cannot send it, and a
    /// cross-origin script needs a preflight, which fails.
    pub fn check_json_content_type(&self) -> Result<(), HttpError> {
        let media_type = self
            .find_header("Content-Type")
            .and_then(|value| value.split(|&byte| byte == b';').next());
        let is_json = media_type.is_some_and(|media_type| {
            media_type
                .trim_ascii()
                .eq_ignore_ascii_case(b"application/json")
        });
        is_json
            .then_some(())
            .ok_or(HttpError::new(415, "send Content-Type: application/json"))
    }

    fn find_header(&self, name: &str) -> Option<&[u8]> {
        let header = self
            .headers
            .iter()
            .find(|(header_name, _)| header_name.eq_ignore_ascii_case(name.as_bytes()));
        header.map(|&(_, value)| value)
    }
}

fn is_loopback_name(host: &str) -> bool {
    let literal = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || literal.is_ok_and(|address| address.to_canonical().is_loopback())
}
