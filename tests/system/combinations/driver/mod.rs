//! Runs a scenario on nginx, and compares each step's result with the model's prediction.

mod api;
mod backend;
mod client;
mod comparison;
mod faults;
mod nginx_config;

use std::collections::{BTreeMap, HashMap};
use std::thread::sleep;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::Value;
use testbed::redis::{Proxy, Redis};
use testbed::websocket::Listener;
use testbed::{Certificates, Config, FakeClock, Nginx, http3};

use super::model::{Effects, Event, ExpectedResponse, Model};
use super::scenario::*;
use backend::{BODY_LENGTH, ScriptedBackend};
use client::OpenRequest;
pub use comparison::Mismatch;
use comparison::{compare_log_entry, compare_response, compare_values};

/// Twice the longest convergence time that the manual states.
const CONVERGENCE_TIMEOUT: Duration = Duration::from_secs(10);
/// A worker asks Redis again once a second.
const REFUSAL_EXPIRY: Duration = Duration::from_millis(1100);
/// Other workers count a killed worker's slots for up to 200 ms longer than the one that a lookup reached.
const SLOT_EPOCH_LAG: Duration = Duration::from_millis(400);

/// Replaces the first text with the second in nginx's configuration, but not in the model's.
pub type PlantedFault = (&'static str, &'static str);

/// How often each kind of step, status and reason occurred.
pub type Coverage = BTreeMap<String, usize>;

pub struct Driver {
    pub trace: Vec<String>,
    pub coverage: Coverage,
    model: Model,
    /// Each request that has not ended, with its id in the access log. A WebSocket has no client.
    open_requests: HashMap<usize, (ClientRequest, Option<OpenRequest>, String)>,
    nginx: Nginx,
    backend: ScriptedBackend,
    websocket_backend: Listener,
    redis: Option<(Proxy, Redis)>,
    clock: Option<FakeClock>,
    planted_fault: Option<PlantedFault>,
    start_time: Instant,
    _certificates: Option<Certificates>,
}

/// Repeats `compare` until it succeeds or `CONVERGENCE_TIMEOUT` has passed.
fn wait_for_match<T>(mut compare: impl FnMut() -> Result<T, Mismatch>) -> Result<T, Mismatch> {
    let start_time = Instant::now();
    loop {
        match compare() {
            Err(_) if start_time.elapsed() < CONVERGENCE_TIMEOUT => {
                sleep((start_time.elapsed() / 4).max(Duration::from_micros(300)));
            }
            result => return result,
        }
    }
}

/// The contents of the `http` block and of the `stream` block.
pub fn format_blocks(
    configuration: &Configuration,
    fault: Option<PlantedFault>,
) -> (String, Option<String>) {
    let plant = |text: String| fault.map_or(text.clone(), |(old, new)| text.replace(old, new));
    (
        plant(nginx_config::format_http_block(configuration)),
        nginx_config::format_stream_block(configuration).map(plant),
    )
}

impl Driver {
    pub fn start(scenario: &Scenario, planted_fault: Option<PlantedFault>) -> Self {
        let configuration = &scenario.configuration;
        let (backend, websocket_backend) = (ScriptedBackend::start(), Listener::bind());
        let redis = configuration.zones.iter().any(Zone::is_in_redis).then(|| {
            let redis = Redis::start();
            (Proxy::start(redis.addr()), redis)
        });
        let certificates = crate::capabilities::is_declared("http3").then(Certificates::generate);
        let (http, stream) = format_blocks(configuration, planted_fault);
        let mut config = Config::new(http)
            .workers(configuration.worker_count)
            .set("BACKEND", backend.server.addr())
            .set("WEBSOCKET_BACKEND", websocket_backend.addr())
            .set(
                "REDIS",
                redis
                    .as_ref()
                    .map_or(String::new(), |(proxy, _)| proxy.url()),
            )
            .set(
                "QUIC",
                certificates
                    .as_ref()
                    .map_or(String::new(), http3::format_listen_directives),
            );
        if let Some(stream) = stream {
            config = config.stream("@STREAM@").set("STREAM", stream);
        }
        let (start_time, mut now) = (Instant::now(), Timestamp::now().as_second() as u64);
        let clock = scenario.has_fake_clock.then(|| {
            // Ten minutes past an hour, so that no clock step ends near midnight.
            let offset = HOUR - now % HOUR + 600;
            now += offset;
            FakeClock::create_running(Duration::from_secs(offset))
        });
        if let Some(clock) = &clock {
            config = config.clock(clock);
        }
        Self {
            trace: Vec::new(),
            coverage: Coverage::new(),
            model: Model::new(configuration.clone(), now),
            open_requests: HashMap::new(),
            nginx: config.start(),
            backend,
            websocket_backend,
            redis,
            clock,
            planted_fault,
            start_time,
            _certificates: certificates,
        }
    }

    pub fn run_steps(&mut self, steps: &[Step]) -> Result<(), Mismatch> {
        self.wait_for_workers()?;
        for step in steps {
            if matches!(step, Step::Restart(_) | Step::AdvanceClock { .. }) {
                self.end_pending_requests()?;
            }
            self.run_step(step)?;
        }
        self.run_step(&Step::EndOutage)?;
        self.end_pending_requests()?;
        (self.model.accounts.keys()).try_for_each(|id| self.compare_account(id))?;
        let zones = self.model.configuration.zones.iter().enumerate();
        (zones.filter(|(_, zone)| {
            zone.is_billing() && !(zone.is_in_redis() && zone.ban_seconds.is_some())
        }))
        .try_for_each(|(index, _)| self.compare_export(index))
    }

    fn end_pending_requests(&mut self) -> Result<(), Mismatch> {
        while self.model.has_pending_requests() {
            assert!(
                self.run_step(&Step::Release { selector: 0 })?
                    || self.run_step(&Step::Abort { selector: 0 })?
                    || self.run_step(&Step::EndOutage)?
            );
        }
        Ok(())
    }

    fn count_occurrence(&mut self, name: impl Into<String>) {
        *self.coverage.entry(name.into()).or_default() += 1;
    }

    /// Returns false if the model skips the step.
    fn run_step(&mut self, step: &Step) -> Result<bool, Mismatch> {
        let effects = match self.model.apply_step(step) {
            Ok(effects) => effects,
            Err(skipped) => {
                self.count_occurrence(format!("skipped: {}", skipped.0));
                return Ok(false);
            }
        };
        let description = format!("{step:?}");
        self.count_occurrence(description.split([' ', '(']).next().unwrap());
        if effects.needs_refusal_expiry {
            sleep(REFUSAL_EXPIRY);
        }
        match step {
            Step::Send(request) => self.send_request(request, &effects)?,
            _ => self.trace.push(description),
        }
        if let (Step::CallApi { action, .. }, Some((id, answer))) = (step, &effects.api_call) {
            self.write_account(*action, id, answer)?;
        }
        self.inject_fault(step)?;
        for (id, event) in &effects.events {
            self.observe_event(*id, event)?;
        }
        (effects.converging_accounts.iter()).try_for_each(|id| self.compare_account(id))?;
        if (effects.events.iter()).any(|(_, event)| matches!(event, Event::Lost)) {
            sleep(SLOT_EPOCH_LAG);
        }
        Ok(true)
    }

    fn send_request(&mut self, request: &ClientRequest, effects: &Effects) -> Result<(), Mismatch> {
        let location = &self.model.configuration.locations[request.location];
        let content = location.content;
        self.backend.register_request(request, location);
        self.trace.push(format!(
            "{:?} {} host={} body={} held={} authorized={} backend={}x502,{} messages={} {}",
            request.protocol,
            client::format_target(request),
            request.host,
            request.has_body,
            request.is_held,
            request.is_authorized,
            request.failure_count,
            request.backend_status,
            request.message_count,
            request
                .completion
                .map_or(String::new(), |completion| format!("{completion:?}")),
        ));
        self.count_occurrence(format!("{:?}", request.protocol));
        self.count_occurrence(format!("{content:?}"));
        let (client, log_id) = match &effects.events[..] {
            [(_, Event::Ends(expected))] if expected.status == 101 => {
                let message_count =
                    client::send_messages(&self.nginx, &self.websocket_backend, request);
                compare_values(
                    "the number of forwarded messages",
                    message_count,
                    expected.message_count,
                )?;
                (None, request.id.to_string())
            }
            _ => {
                let (client, log_id) = client::send_request(&self.nginx, request, content);
                (Some(client), log_id)
            }
        };
        self.open_requests
            .insert(request.id, (request.clone(), client, log_id));
        Ok(())
    }

    fn observe_event(&mut self, id: usize, event: &Event) -> Result<(), Mismatch> {
        if !matches!(event, Event::Ends(_)) {
            self.trace.push(format!("    {id} {event:?}"));
            self.count_occurrence(format!("{event:?}"));
        }
        match event {
            Event::ReachesBackend => {
                wait_for_match(|| {
                    compare_values("the number of fetches", self.backend.get_fetch_count(id), 1)
                })
                .map_err(|mismatch| {
                    format!("{mismatch}; {:?}", self.find_log_entry(&id.to_string()))
                })?;
            }
            Event::Queued => self.compare_queue_depth()?,
            Event::Released => self.backend.release_request(id),
            Event::Aborted => {
                if let Some(OpenRequest::Http1(connection)) =
                    self.open_requests.get_mut(&id).unwrap().1.take()
                {
                    connection.abort();
                }
            }
            Event::Lost => {
                self.open_requests.remove(&id);
                self.compare_queue_depth()?;
            }
            Event::Ends(expected) => {
                (self.compare_result(id, expected))
                    .map_err(|mismatch| format!("{mismatch}\n{expected:?}"))?;
            }
        }
        Ok(())
    }

    fn find_log_entry(&self, log_id: &str) -> Result<Value, Mismatch> {
        let (log, prefix) = (
            self.nginx.read_file("requests.log"),
            format!(r#"{{"id":"{log_id}""#),
        );
        let line = log.lines().rfind(|line| line.starts_with(&prefix));
        line.and_then(|line| serde_json::from_str(line).ok())
            .ok_or(format!("request {log_id} is not logged"))
    }

    fn compare_result(&mut self, id: usize, expected: &ExpectedResponse) -> Result<(), Mismatch> {
        let (request, client, log_id) = self.open_requests.remove(&id).unwrap();
        let content = self.model.configuration.locations[request.location].content;
        if client.is_some() {
            // A request that nginx admits by mistake must not block.
            self.backend.release_request(id);
        }
        let response = client.map(OpenRequest::read_response);
        let entry = wait_for_match(|| self.find_log_entry(&log_id))?;
        self.trace.push(format!("    {entry}"));
        self.count_occurrence(format!("status {}", expected.status));
        self.count_occurrence(format!("reason {}", entry["reason"].as_str().unwrap()));
        compare_log_entry(&entry, expected, content)?;
        compare_values(
            "the number of fetches",
            self.backend.get_fetch_count(id),
            expected.fetch_count,
        )?;
        let Some(response) = response else {
            return Ok(());
        };
        let is_refused_session = content == Content::Stream && expected.refusal.is_some();
        compare_values(
            "whether the connection was closed",
            response.is_none(),
            is_refused_session,
        )?;
        let Some(response) = response else {
            return Ok(());
        };
        if response.body.starts_with(b"x") {
            compare_values("the body's length", response.body.len(), BODY_LENGTH)?;
        }
        if content == Content::Stream {
            return Ok(());
        }
        compare_response(&response, expected, self.start_time.elapsed().as_secs())
            .map_err(|mismatch| format!("{mismatch}\n{:?}", response.headers))
    }
}
