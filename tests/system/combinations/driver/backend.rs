//! A backend that answers each request as its `ClientRequest` specifies.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use testbed::model_server::build_generation;
use testbed::{Backend, BackendResponse, Latch, ReceivedRequest};

use crate::combinations::scenario::*;

/// Larger than the burst of a `bandwidth=` zone.
pub const BODY_LENGTH: usize = 8000;

struct Script {
    request: ClientRequest,
    has_accel_redirect: bool,
    latch: Latch,
    fetch_count: usize,
}

pub struct ScriptedBackend {
    pub server: Backend,
    scripts: Arc<Mutex<HashMap<usize, Script>>>,
}

impl ScriptedBackend {
    pub fn start() -> Self {
        let scripts = Arc::<Mutex<HashMap<usize, Script>>>::default();
        let handler_scripts = scripts.clone();
        let server = Backend::start(move |received| handle_request(received, &handler_scripts));
        Self { server, scripts }
    }

    pub fn register_request(&self, request: &ClientRequest, location: &Location) {
        let script = Script {
            request: request.clone(),
            has_accel_redirect: location.redirect == Some(Redirect::Accel),
            latch: Latch::default(),
            fetch_count: 0,
        };
        self.scripts.lock().unwrap().insert(request.id, script);
    }

    pub fn get_fetch_count(&self, id: usize) -> usize {
        self.scripts.lock().unwrap()[&id].fetch_count
    }

    pub fn release_request(&self, id: usize) {
        self.scripts.lock().unwrap()[&id].latch.open();
    }
}

impl Drop for ScriptedBackend {
    fn drop(&mut self) {
        self.scripts
            .lock()
            .unwrap()
            .values()
            .for_each(|script| script.latch.open());
    }
}

fn handle_request(
    received: &ReceivedRequest,
    scripts: &Mutex<HashMap<usize, Script>>,
) -> BackendResponse {
    let original_uri = received.headers.get("X-Original-Uri");
    let (path, query) = original_uri
        .unwrap_or(&received.target)
        .split_once("?id=")
        .unwrap();
    let id: usize = query.split('&').next().unwrap().parse().unwrap();
    let mut scripts = scripts.lock().unwrap();
    let script = scripts.get_mut(&id).unwrap();
    let request = script.request.clone();
    if original_uri.is_some() {
        return BackendResponse::status(if request.is_authorized { 200 } else { 403 });
    }
    script.fetch_count += 1;
    let (fetch_count, latch, has_accel_redirect) = (
        script.fetch_count,
        script.latch.clone(),
        script.has_accel_redirect,
    );
    drop(scripts);
    if request.is_held {
        latch.wait();
    }
    let is_redirected = (received.headers.get("X-Location"))
        .is_some_and(|index| index != request.location.to_string());
    let response = BackendResponse::status(200).body([b'x'; BODY_LENGTH]);
    match request.completion {
        _ if is_redirected => response,
        _ if fetch_count <= request.failure_count => BackendResponse::status(502),
        _ if request.backend_status != 200 => BackendResponse::status(request.backend_status),
        _ if has_accel_redirect && id.is_multiple_of(2) => {
            response.header("X-Accel-Redirect", "@target")
        }
        _ if has_accel_redirect => response.header("X-Accel-Redirect", format!("/0/?id={query}")),
        None => response,
        Some(completion) => {
            let body =
                serde_json::from_slice(&received.body).expect("the request body is not JSON");
            let usage = (completion.input_tokens, completion.output_tokens);
            let generation = build_generation(path, &body, usage, "word").unwrap();
            let tokens = generation.token_event.repeat(usage.1 as usize);
            match completion.is_stream {
                true => (response.header("Content-Type", "text/event-stream"))
                    .body(generation.first_events + &tokens + &generation.last_events),
                false => (response.header("Content-Type", "application/json"))
                    .body(generation.object.to_string()),
            }
        }
    }
}
