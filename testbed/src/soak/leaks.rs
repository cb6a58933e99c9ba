//! Checks for resource leaks between rounds, while there is no traffic.

use std::collections::HashMap;
use std::fs;

use super::Rule;
use super::deployment::{
    Deployment, NODE_COUNT, QUEUE_LENGTH, Route, SECRET_KEY_PREFIX, SLOT_COUNT,
};
use super::history::{History, compute_peak_concurrency, sleep_seconds};
use crate::process::{Pid, is_running, read_status_kilobytes};
use crate::{Nginx, Request, run_concurrently};

/// In seconds: the 2 s guaranteed for slot reclamation, plus a margin for a loaded machine.
const CLEANUP_TIMEOUT: f64 = 5.0;
/// Allows for a worker's optional connections to the sentinel and to each server.
const MAX_HANDLE_GROWTH: usize = 4;
const MAX_MEMORY_GROWTH_KB: usize = 2048;

#[derive(Clone, Copy)]
struct ResourceUsage {
    /// The total number of file descriptors, threads and shared mappings.
    handle_count: usize,
    memory_kb: usize,
}

impl ResourceUsage {
    fn measure(process: Pid) -> Option<Self> {
        let count_entries = |directory| {
            Some(
                fs::read_dir(format!("/proc/{process}/{directory}"))
                    .ok()?
                    .count(),
            )
        };
        let maps = fs::read_to_string(format!("/proc/{process}/maps")).ok()?;
        Some(Self {
            handle_count: count_entries("fd")?
                + count_entries("task")?
                + maps.matches(" rw-s ").count(),
            memory_kb: read_status_kilobytes(process, "RssAnon")?,
        })
    }
}

/// Stores the resource usage of each process at its first check, as the baseline.
#[derive(Default)]
pub struct LeakDetector(HashMap<Pid, ResourceUsage>);

impl LeakDetector {
    pub fn check_leaks(
        &mut self,
        history: &History,
        deployment: &Deployment,
        exiting_pids: &mut Vec<Pid>,
    ) {
        let deadline = history.now() + CLEANUP_TIMEOUT;
        let poll_until = |condition: &mut dyn FnMut() -> bool| loop {
            let has_timed_out = history.now() > deadline;
            if condition() {
                return true;
            } else if has_timed_out {
                return false;
            }
            sleep_seconds(0.05);
        };

        run_concurrently(2 * NODE_COUNT, |index| {
            let (node, route) = (index / 2, [Route::Slots, Route::Gate][index % 2]);
            if !poll_until(&mut || has_full_capacity(history, &deployment.nodes[node], node, route))
            {
                history.add_violation(
                    Rule::SlotsReturn,
                    format!("{route:?} on idle node {node} has leaked a slot or a queue entry"),
                );
            }
        });
        if !poll_until(&mut || !exiting_pids.iter().copied().any(is_running)) {
            exiting_pids.retain(|&process| is_running(process));
            history.add_violation(
                Rule::OldWorkersExit,
                format!("processes {exiting_pids:?} have not exited"),
            );
        }
        exiting_pids.clear();

        // Remove exited processes, because PIDs can be reused.
        self.0.retain(|&process, _| is_running(process));
        for (node, nginx) in deployment.nodes.iter().enumerate() {
            let workers = nginx
                .worker_pids()
                .into_iter()
                .map(|worker| ("a worker", worker));
            for (role, process) in workers.chain([("the master", nginx.master_pid())]) {
                let Some(mut current) = ResourceUsage::measure(process) else {
                    continue;
                };
                let baseline = *self.0.entry(process).or_insert(current);
                poll_until(&mut || {
                    current = ResourceUsage::measure(process).unwrap_or(current);
                    current.handle_count <= baseline.handle_count + MAX_HANDLE_GROWTH
                });
                check_resource_growth(
                    history,
                    &format!("{role} of node {node}"),
                    baseline,
                    current,
                );
            }
        }
        check_redis_keys(history, deployment);
    }
}

/// Whether a burst that fills all slots and the queue is fully admitted, and reaches `SLOT_COUNT`
/// concurrent fetches.
fn has_full_capacity(history: &History, nginx: &Nginx, node: usize, route: Route) -> bool {
    let (sent_at, queue_length) = (
        history.now(),
        if route == Route::Gate {
            QUEUE_LENGTH
        } else {
            0
        },
    );
    let request = Request::get(route.format_target(sent_at, 0.15))
        .header("X-Key", format!("{SECRET_KEY_PREFIX}-{sent_at}"));
    let statuses = run_concurrently(SLOT_COUNT + queue_length, |_| nginx.send(&request).status);
    let entries = history.lock_entries();
    let matching_fetches = entries
        .fetches
        .iter()
        .filter(|fetch| (fetch.sent_at, fetch.node) == (sent_at, node));
    statuses.iter().all(|&status| status == 200)
        && compute_peak_concurrency(matching_fetches.map(|fetch| &fetch.span)) >= SLOT_COUNT as i32
}

fn check_resource_growth(
    history: &History,
    process: &str,
    baseline: ResourceUsage,
    current: ResourceUsage,
) {
    let handle_count = current.handle_count.saturating_sub(baseline.handle_count);
    let memory_kb = current.memory_kb.saturating_sub(baseline.memory_kb);
    if handle_count > MAX_HANDLE_GROWTH {
        history.add_violation(
            Rule::NoHandleLeak,
            format!(
                "{process} has {handle_count} handles more than its baseline of {}",
                baseline.handle_count
            ),
        );
    }
    if memory_kb > MAX_MEMORY_GROWTH_KB {
        history.add_violation(
            Rule::NoMemoryLeak,
            format!(
                "{process} has {memory_kb} KB more than its baseline of {} KB",
                baseline.memory_kb
            ),
        );
    }
    let mut entries = history.lock_entries();
    entries.max_handle_growth = entries.max_handle_growth.max(handle_count);
    entries.max_memory_growth_kb = entries.max_memory_growth_kb.max(memory_kb);
}

fn check_redis_keys(history: &History, deployment: &Deployment) {
    let primary = deployment.redis.primary();
    let keys = primary.list_keys("*");
    let mut pipeline = redis::pipe();
    for key in &keys {
        pipeline.pttl(key);
    }
    let ttls: Vec<i64> = pipeline
        .query(&mut primary.connect())
        .expect("the PTTL pipeline failed");
    for (key, ttl) in keys.iter().zip(ttls) {
        if ttl == -1 {
            history.add_violation(Rule::KeysExpire, format!("{key} has no expiry"));
        }
        if key.contains(SECRET_KEY_PREFIX) {
            history.add_violation(
                Rule::KeysStaySecret,
                format!("Redis contains the plaintext key {key}"),
            );
        }
    }
}
