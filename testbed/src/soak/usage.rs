//! Compares the reported usage of the daily and monthly quotas with the costs that the clients
//! recorded.

use super::Rule;
use super::deployment::{Deployment, Route};
use super::faults::RECOVERY_TIMEOUT;
use super::history::Fault::{Failover, Freeze, Kill, Restart, Stall};
use super::history::{ClientKind, ClientRequest, History, sleep_seconds, spans_overlap};
use super::traffic::MAX_COST;

/// In seconds. A failover may lose the writes of this interval before it.
const REPLICATION_LAG: f64 = 0.5;

/// Checks that each zone's usage is within the expected bounds. Requires that no traffic is
/// running.
pub fn check_usage(history: &History, deployment: &Deployment) {
    let (min_usage, max_usage) = compute_usage_bounds(history);
    let deadline = history.now() + RECOVERY_TIMEOUT;
    for zone in ["daily", "monthly"] {
        let get_usage = || deployment.nodes[0].get("/Usage").json()[zone]["used"].as_u64();
        let is_within_bounds =
            |used: Option<u64>| used.is_some_and(|used| (min_usage..=max_usage).contains(&used));
        while !is_within_bounds(get_usage()) && history.now() < deadline {
            sleep_seconds(0.1);
        }
        let used = get_usage();
        if !is_within_bounds(used) {
            let details =
                format!("{zone} shows {used:?}, which is not in {min_usage}..={max_usage}");
            history.add_violation(Rule::TrueCounts, details);
        }
    }
}

/// Returns the minimum and maximum possible usage of `OVER_LIMIT_KEY`.
fn compute_usage_bounds(history: &History) -> (u64, u64) {
    let entries = history.lock_entries();
    let is_affected_by_fault = |client_request: &ClientRequest| {
        entries.faults.iter().any(|(kind, span)| {
            let recovery_seconds = match kind {
                Freeze | Restart | Failover | Stall => RECOVERY_TIMEOUT,
                // The killed worker may have had an unsent settlement.
                Kill(node) if *node == client_request.node => 0.0,
                _ => return false,
            };
            spans_overlap(
                &client_request.span,
                &(span.start - REPLICATION_LAG..span.end + recovery_seconds),
            )
        })
    };
    let is_customer_request = |request: &&ClientRequest| {
        (request.client, request.route) == (ClientKind::OverLimit, Route::Daily)
    };
    let (mut min_usage, mut max_usage) = (0, 0);
    for client_request in entries.requests.iter().filter(is_customer_request) {
        if client_request.get_status() == Some(200) && !is_affected_by_fault(client_request) {
            (min_usage, max_usage) = (
                min_usage + client_request.cost,
                max_usage + client_request.cost,
            );
        } else {
            max_usage += MAX_COST;
        }
    }
    (min_usage, max_usage)
}
