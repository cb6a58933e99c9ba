//! The deployment under test, accessed over HTTP or HTTPS.

use std::io::Read;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use ureq::Agent;
use ureq::http::{HeaderName, HeaderValue, Method, Request};

use super::target::{RETRY_AFTER, Response, Target};
use crate::error::CommandError;
use crate::http_client::{ClientOptions, MAX_CONNECTIONS, parse_url};
use crate::progress;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The maximum number of body bytes to read. A longer body closes the connection.
const MAX_BODY_BYTES: u64 = 1 << 20;
const EXCEEDS_LIMIT_BODY: &[u8] = br#"{"error":"exceeds_limit"}"#;

#[derive(Debug, clap::Args)]
pub struct Endpoint {
    /// An http:// or https:// URL under the limit, cheap and safe to repeat
    url: String,

    /// A header to send, such as the API key; may be repeated
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE")]
    headers: Vec<String>,

    /// The request method
    #[arg(short = 'X', long, default_value = "GET")]
    method: Method,

    #[command(flatten)]
    client: ClientOptions,
}

impl Endpoint {
    /// Builds the request. Errors include neither the URL nor a header, since either may contain a
    /// key.
    fn build_request(&self) -> Result<Request<()>, CommandError> {
        let mut request = Request::new(());
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = parse_url(&self.url)?;
        for (index, header) in self.headers.iter().enumerate() {
            let (name, value) = parse_header(header).ok_or_else(|| {
                format!("header {} is not of the form \"Name: value\"", index + 1)
            })?;
            request.headers_mut().append(name, value);
        }
        Ok(request)
    }
}

fn parse_header(header: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = header.split_once(':')?;
    Some((name.parse().ok()?, value.trim().parse().ok()?))
}

pub struct HttpTarget {
    agent: Agent,
    request: Request<()>,
    start: Instant,
    progress: ProgressBar,
}

impl HttpTarget {
    pub fn new(endpoint: &Endpoint) -> Result<Self, CommandError> {
        Ok(Self {
            agent: endpoint.client.create_agent(REQUEST_TIMEOUT)?,
            request: endpoint.build_request()?,
            start: Instant::now(),
            progress: progress::create_spinner(),
        })
    }

    fn send_request(&self) -> Result<Response, ureq::Error> {
        let sent_at = self.now();
        let (head, body) = self.agent.run(self.request.clone())?.into_parts();
        let received_at = self.now();
        // Ignore errors in reading the body, because the rules check only the status and the
        // headers.
        let mut body_bytes = Vec::new();
        let _ = body
            .into_reader()
            .take(MAX_BODY_BYTES)
            .read_to_end(&mut body_bytes);
        let headers = (head.headers.iter())
            .filter(|(name, _)| name.as_str().contains("ratelimit") || *name == RETRY_AFTER)
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        Ok(Response {
            status: head.status.as_u16(),
            headers,
            exceeds_limit: head.status.as_u16() >= 400 && body_bytes == EXCEEDS_LIMIT_BODY,
            sent_at,
            received_at,
        })
    }
}

impl Target for HttpTarget {
    fn now(&self) -> Duration {
        self.start.elapsed()
    }

    fn sleep_until(&mut self, time: Duration) {
        thread::sleep(time.saturating_sub(self.now()));
    }

    fn send_requests(&mut self, count: u64) -> Result<Vec<Response>, CommandError> {
        let started_count = AtomicU64::new(0);
        let run_connection = || -> Result<Vec<_>, _> {
            std::iter::from_fn(|| {
                (started_count.fetch_add(1, Relaxed) < count).then(|| self.send_request())
            })
            .collect::<Result<_, _>>()
            .inspect_err(|_| started_count.store(count, Relaxed))
        };
        let responses = thread::scope(|scope| {
            let threads: Vec<_> = (0..count)
                .take(MAX_CONNECTIONS)
                .map(|_| scope.spawn(run_connection))
                .collect();
            let thread_results = threads
                .into_iter()
                .map(|thread| thread.join().expect("a request does not panic"));
            thread_results.collect::<Result<Vec<_>, _>>()
        });
        let host = self.request.uri().host().unwrap_or_default();
        let mut responses = responses
            .map_err(|error| format!("no answer from {host}: {error}"))?
            .concat();
        responses.sort_by_key(|response| response.sent_at);
        Ok(responses)
    }

    fn report_progress(&mut self, step: String) {
        // The spinner is hidden in CI, so print `step` to show that the command has not hung.
        match self.progress.is_hidden() {
            true => eprintln!("{step}"),
            false => self.progress.set_message(step),
        }
    }
}
