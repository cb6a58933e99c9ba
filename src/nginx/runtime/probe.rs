//! Polls a backend's load over HTTP, on a thread so that the worker never blocks.

use std::cell::{OnceCell, RefCell};
use std::io;
use std::thread::JoinHandle;
use std::time::Duration;

use ureq::Agent;
use ureq::http::Uri;

use crate::background;
use crate::config::LoadFormat;

const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_RESPONSE_BYTES: u64 = 256;

pub struct Probe {
    url: Uri,
    format: LoadFormat,
    /// Created lazily in the worker, so that no connection is shared across a fork.
    agent: OnceCell<Agent>,
    poll_thread: RefCell<Option<JoinHandle<Result<(), String>>>>,
}

impl Probe {
    pub fn new(url: Uri, format: LoadFormat) -> Self {
        let (agent, poll_thread) = Default::default();
        Self {
            url,
            format,
            agent,
            poll_thread,
        }
    }

    /// Starts a poll unless this worker's previous one is in progress. `on_load` runs on the poll
    /// thread.
    pub fn start_poll(&self, on_load: impl FnOnce(f64) + Send + 'static) -> io::Result<()> {
        let mut poll_thread = self.poll_thread.borrow_mut();
        if poll_thread.is_some() {
            return Ok(());
        }
        let agent = self.agent.get_or_init(|| {
            crate::crypto::install_tls_provider();
            let config = Agent::config_builder().timeout_global(Some(PROBE_TIMEOUT));
            config.proxy(None).max_redirects(0).build().into()
        });
        let (agent, url, format) = (agent.clone(), self.url.clone(), self.format);
        *poll_thread = Some(background::spawn_thread(move || {
            fetch_load(&agent, url, format).map(on_load)
        })?);
        Ok(())
    }

    /// Takes the result of the last poll, or returns `None` if no poll has finished since the last
    /// call.
    pub fn take_result(&self) -> Option<Result<(), String>> {
        let thread = self
            .poll_thread
            .borrow_mut()
            .take_if(|thread| thread.is_finished())?;
        thread.join().ok()
    }
}

impl Drop for Probe {
    /// Joins the poll thread, because nginx unloads the module's code after freeing its
    /// configuration.
    fn drop(&mut self) {
        drop(self.poll_thread.get_mut().take().map(JoinHandle::join));
    }
}

fn fetch_load(agent: &Agent, url: Uri, format: LoadFormat) -> Result<f64, String> {
    let body = agent.get(url).call().and_then(|response| {
        let body = response.into_body().into_with_config();
        body.limit(MAX_RESPONSE_BYTES).read_to_vec()
    });
    let load = format.parse_load(&body.map_err(format_fetch_error)?);
    load.ok_or_else(|| "its answer is no load; see probe_format=".to_owned())
}

/// Formats `error` for the log, with a remedy if it is a TLS error.
fn format_fetch_error(error: ureq::Error) -> String {
    match &error {
        ureq::Error::Io(cause)
            if cause
                .get_ref()
                .is_some_and(|cause| cause.is::<rustls::Error>()) =>
        {
            format!("{error}; serve probe= with a publicly trusted certificate, or use http://")
        }
        _ => error.to_string(),
    }
}
