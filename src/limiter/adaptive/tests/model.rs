//! Simulates a backend with a handler pool and a backlog, behind the controller's limit.

use std::collections::VecDeque;

use super::super::*;
use crate::store::Shared;

#[derive(Clone, Copy, Debug)]
pub struct Backend {
    pub handler_count: usize,
    pub service_ms: f64,
    /// Service times are uniformly distributed in `service_ms * (1 ± jitter)`.
    pub jitter: f64,
    /// Service times are multiplied by `1 + slowdown_per_queued * backlog_len`.
    pub slowdown_per_queued: f64,
    /// A request fails after waiting this long for a handler.
    pub queue_timeout_ms: Millis,
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub policy: AdaptivePolicy,
    pub limit: ConfiguredLimit,
    pub seconds: u64,
    /// The offered load in requests per second.
    pub demand: f64,
    pub seed: u64,
    /// The number of nodes. Each has its own controller, `limit` and `demand`.
    pub node_count: usize,
    /// Whether the nodes count their requests together, against one `limit`.
    pub is_shared: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SecondStats {
    pub scale: f64,
    pub latency_bound: Millis,
    pub success_count: u64,
    pub failure_count: u64,
}

pub fn compute_goodput(seconds: &[SecondStats]) -> f64 {
    seconds
        .iter()
        .map(|second| second.success_count)
        .sum::<u64>() as f64
        / seconds.len() as f64
}

struct Node<'a> {
    controller: SharedController<'a>,
    /// The node's clock offset, which makes the nodes step at different times.
    clock_offset: Millis,
    permits: f64,
    waiting: f64,
    in_flight: u64,
}

#[derive(Clone, Copy)]
struct Fetch {
    node: usize,
    began: Millis,
}

/// Runs `scenario`, and returns the statistics of each second. `backend` maps a time to the
/// backend's parameters.
pub fn simulate(scenario: &Scenario, backend: impl Fn(Millis) -> Backend) -> Vec<SecondStats> {
    let states: Vec<Shared<ControllerState>> = (0..scenario.node_count)
        .map(|_| Shared::new().unwrap())
        .collect();
    let mut nodes: Vec<Node> = (states.iter().zip(0..))
        .map(|(state, node_index)| Node {
            controller: SharedController::new(&scenario.policy, state),
            clock_offset: node_index * 137,
            permits: 0.0,
            waiting: 0.0,
            in_flight: 0,
        })
        .collect();
    let mut rng = fastrand::Rng::with_seed(scenario.seed);
    let mut history = vec![SecondStats::default(); scenario.seconds as usize];
    let (mut backlog, mut in_service) = (VecDeque::new(), Vec::<(Fetch, Millis)>::new());
    for now in 0..scenario.seconds * 1000 {
        let (second, backend) = (&mut history[now as usize / 1000], backend(now));
        let mut finish_fetch = |nodes: &mut [Node], fetch: Fetch, failed: bool| {
            second.failure_count += u64::from(failed);
            second.success_count += u64::from(!failed);
            let node = &mut nodes[fetch.node];
            node.in_flight -= 1;
            node.controller.record_result(FetchResult {
                started_at: fetch.began + node.clock_offset,
                elapsed_ms: now - fetch.began,
                failed: Some(failed),
            });
        };
        for (fetch, _) in in_service.extract_if(.., |(_, end)| *end <= now) {
            finish_fetch(&mut nodes, fetch, false);
        }
        let first_node = rng.usize(..scenario.node_count);
        for node in (first_node..scenario.node_count).chain(0..first_node) {
            backlog.extend(
                (0..admit_fetches(scenario, &mut nodes, node)).map(|_| Fetch { node, began: now }),
            );
        }
        while in_service.len() < backend.handler_count
            && let Some(fetch) = backlog.pop_front()
        {
            let jitter_factor = 1.0 + backend.jitter * (2.0 * rng.f64() - 1.0);
            let slowdown = 1.0 + backend.slowdown_per_queued * backlog.len() as f64;
            in_service.push((
                fetch,
                now + (backend.service_ms * jitter_factor * slowdown).round() as Millis,
            ));
        }
        let has_expired = |fetch: &&Fetch| fetch.began + backend.queue_timeout_ms <= now;
        while let Some(&fetch) = backlog.front().filter(has_expired) {
            backlog.pop_front();
            finish_fetch(&mut nodes, fetch, true);
        }
        for Node {
            controller,
            clock_offset,
            ..
        } in &nodes
        {
            if now + clock_offset >= controller.next_step_time() {
                second.scale = controller
                    .run_step_if_due(scenario.limit, false, now + clock_offset)
                    .unwrap();
                second.latency_bound = controller.latency_bound().unwrap_or(0);
            }
        }
    }
    history
}

/// Returns the number of fetches that node `node_index` starts in this millisecond.
fn admit_fetches(scenario: &Scenario, nodes: &mut [Node], node_index: usize) -> usize {
    let fleet_in_flight: u64 = nodes.iter().map(|node| node.in_flight).sum();
    let node = &mut nodes[node_index];
    let (scale, in_flight) = (
        node.controller.scale(),
        if scenario.is_shared {
            fleet_in_flight
        } else {
            node.in_flight
        },
    );
    node.waiting = f64::min(node.waiting + scenario.demand / 1000.0, 5.0);
    node.permits = match scenario.limit {
        ConfiguredLimit::Rate { per_second } => {
            f64::min(node.permits + scale * per_second.unwrap() / 1000.0, 5.0)
        }
        ConfiguredLimit::Concurrency { slots } => {
            (scale * slots as f64).round().max(1.0) - in_flight as f64
        }
    };
    let count = node.permits.min(node.waiting).max(0.0).floor();
    (node.permits, node.waiting) = (node.permits - count, node.waiting - count);
    for admitted in 1..=count as u64 {
        node.in_flight += 1;
        node.controller.record_start(1, in_flight + admitted);
    }
    count as usize
}
