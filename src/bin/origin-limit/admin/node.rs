//! The HTTP client for one node's `origin_limit_api`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::Agent;
use ureq::http::header::{AUTHORIZATION, CONTENT_TYPE};
use ureq::http::{HeaderValue, Method, Request, Uri};

use super::secret;
use crate::error::CommandError;
use crate::http_client::{ClientOptions, parse_url};
use crate::output::escape_for_terminal;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct ApiOptions {
    /// Read the API's token from this file; - is standard input
    #[arg(long, value_name = "PATH")]
    token_file: Option<PathBuf>,

    #[command(flatten)]
    client: ClientOptions,
}

/// The options that select one zone of one node.
#[derive(clap::Args)]
pub struct ZoneOptions {
    /// The URL of a node's origin_limit_api
    url: String,

    /// The zone's name
    #[arg(long, value_name = "NAME")]
    pub zone: String,

    #[command(flatten)]
    api_options: ApiOptions,
}

impl ZoneOptions {
    pub fn create_client(&self) -> Result<ApiClient, CommandError> {
        Ok((self
            .api_options
            .create_clients(std::slice::from_ref(&self.url))?)
        .remove(0))
    }

    /// Fails if both `path` and `--token-file` are standard input.
    pub fn check_single_stdin_reader(&self, path: &Path, input_name: &str) -> Result<(), String> {
        let token_file = self.api_options.token_file.as_deref();
        match secret::is_standard_input(path) && token_file.is_some_and(secret::is_standard_input) {
            true => Err(format!(
                "{input_name} and the token cannot both come from standard input: give a path for one"
            )),
            false => Ok(()),
        }
    }
}

impl ApiOptions {
    pub fn create_clients(&self, urls: &[String]) -> Result<Vec<ApiClient>, CommandError> {
        let authorization = self.read_authorization()?;
        let create_client = |url: &String| {
            let url = parse_url(url)?;
            let mut parts = url.clone().into_parts();
            parts.path_and_query = Some(format!("{}?format=json", url.path()).parse()?);
            let port = url.port().map(|port| format!(":{port}"));
            Ok(ApiClient {
                name: format!(
                    "{}{}",
                    url.host().unwrap_or_default(),
                    port.unwrap_or_default()
                ),
                url: Uri::from_parts(parts)?,
                agent: self.client.create_agent(REQUEST_TIMEOUT)?,
                authorization: authorization.clone(),
            })
        };
        urls.iter().map(create_client).collect()
    }

    fn read_authorization(&self) -> Result<Option<HeaderValue>, CommandError> {
        let Some(path) = &self.token_file else {
            return Ok(None);
        };
        let value = [b"Bearer ", secret::read_secret(path, "token")?.trim_ascii()].concat();
        Ok(Some(
            HeaderValue::from_bytes(&value).map_err(|_| "the token has a control character")?,
        ))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    message: String,
    /// The node may have applied the request despite the error.
    pub may_have_applied: bool,
}

pub struct ApiClient {
    /// `host:port` only, because the rest of the URL may contain a password.
    pub name: String,
    url: Uri,
    agent: Agent,
    authorization: Option<HeaderValue>,
}

impl ApiClient {
    pub fn fetch_snapshot<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        self.request_json(Method::GET, String::new())
    }

    pub fn call<T: DeserializeOwned>(&self, query: &Value) -> Result<T, ApiError> {
        self.request_json(Method::POST, query.to_string())
    }

    /// Like [`Self::call`], for an idempotent `query` of a long job, which one timeout must not end.
    pub fn call_with_retries<T: DeserializeOwned>(&self, query: &Value) -> Result<T, ApiError> {
        for delay_ms in [200, 1000] {
            match self.call(query) {
                Err(error) if error.may_have_applied => {
                    std::thread::sleep(Duration::from_millis(delay_ms))
                }
                result => return result,
            }
        }
        self.call(query)
    }

    fn request_json<T: DeserializeOwned>(
        &self,
        method: Method,
        body: String,
    ) -> Result<T, ApiError> {
        let create_error = |may_have_applied, message: String| ApiError {
            message: escape_for_terminal(&format!("{}: {message}", self.name)),
            may_have_applied,
        };
        let (status, body) = self.send_request(method, body).map_err(|cause| {
            let was_not_sent = matches!(&cause, ureq::Error::HostNotFound)
                || matches!(&cause, ureq::Error::Io(io) if io.kind() == ErrorKind::ConnectionRefused);
            create_error(!was_not_sent, format!("no answer: {cause}"))
        })?;
        let response: Value = serde_json::from_slice(&body).unwrap_or_default();
        let hint = match (status == 401, &self.authorization) {
            (false, _) => "",
            (true, None) => " (see --token-file)",
            (true, Some(_)) => " (the token in --token-file is wrong)",
        };
        let unexpected_response_error = || {
            create_error(
                status >= 500,
                format!("status {status}, and not an answer of origin_limit_api: check the URL"),
            )
        };
        match response["error"].as_str() {
            Some(message) => Err(create_error(status == 503, format!("{message}{hint}"))),
            None if matches!(status, 200 | 202) && response.is_object() => {
                T::deserialize(response).map_err(|_| unexpected_response_error())
            }
            None => Err(unexpected_response_error()),
        }
    }

    fn send_request(&self, method: Method, body: String) -> Result<(u16, Vec<u8>), ureq::Error> {
        let mut request = Request::builder()
            .method(method)
            .uri(&self.url)
            .header(CONTENT_TYPE, "application/json");
        if let Some(value) = &self.authorization {
            request = request.header(AUTHORIZATION, value);
        }
        let mut response = match body.is_empty() {
            true => self.agent.run(request.body(())?),
            false => self.agent.run(request.body(body)?),
        }?;
        Ok((
            response.status().as_u16(),
            response.body_mut().read_to_vec()?,
        ))
    }
}
