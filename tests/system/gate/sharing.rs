//! Priorities, round-robin scheduling of tenants, and displacement, across workers.

use std::collections::HashSet;

use testbed::storm::ENTIRE_RUN;
use testbed::storm::sharing::{self, CONCURRENCY_LIMIT, Proxy, Scenario};
use testbed::{Backend, Connection, Latch, Nginx, Request, wait_until};

use super::{
    enqueue_request, get_outcome, get_queue_log_lines, get_received_targets, parse_worker_pid,
    send_held_request, start_with_slot_held, wait_for_access_log,
};

fn start_fair_queue(parameters: &str) -> (Nginx, Backend, Latch, Connection) {
    let gate = format!(
        "origin_limit zone=slot;
         origin_limit_queue {parameters} priority=$http_x_priority fair=$http_x_tenant;"
    );
    start_with_slot_held(&gate, "location = /metrics { origin_limit_metrics; }")
}

fn build_tenant_request(tenant: &str, priority: &str, index: usize) -> Request {
    let request = Request::get(format!("/{tenant}{index}"));
    request
        .header("X-Tenant", tenant)
        .header("X-Priority", priority)
}

fn enqueue_for_tenant(
    nginx: &Nginx,
    tenant: &str,
    priority: &str,
    count: usize,
) -> Vec<Connection> {
    let enqueue_at_index =
        |index| enqueue_request(nginx, &build_tenant_request(tenant, priority, index));
    (0..count).map(enqueue_at_index).collect()
}

/// Opens `latch`, waits for `count` waiters to reach `backend`, and returns their targets
/// concatenated in arrival order.
fn drain_and_get_order(backend: &Backend, latch: &Latch, count: usize) -> String {
    latch.open();
    wait_until("the waiters to be served", || {
        backend.request_count() > count
    });
    get_received_targets(backend)[1..].concat()
}

#[test]
fn admits_by_priority_and_treats_non_numeric_priority_as_zero() {
    let gate =
        "origin_limit zone=slot; origin_limit_queue 20 timeout=1m priority=$http_x_priority;";
    let (nginx, backend, latch, _slot_holder) = start_with_slot_held(gate, "");
    let priorities = ["0", "gold", "5", "", "9", "-1", "5.0", "100", "1"];
    let enqueue_with_priority =
        |(index, priority)| enqueue_request(&nginx, &build_tenant_request("", priority, index));
    let _waiters: Vec<_> = priorities
        .into_iter()
        .enumerate()
        .map(enqueue_with_priority)
        .collect();
    assert_eq!(
        drain_and_get_order(&backend, &latch, 9),
        "/4/7/2/6/8/0/1/3/5"
    );
}

#[test]
fn schedules_tenants_round_robin_across_workers_and_reload() {
    let (nginx, backend, latch, _slot_holder) = start_fair_queue("50 timeout=1m");
    let _heavy_waiters = enqueue_for_tenant(&nginx, "a", "0", 6);
    nginx.reload();
    let _other_waiters = [("b", "0", 3), ("c", "0", 1), ("d", "1", 2)]
        .map(|(tenant, priority, count)| enqueue_for_tenant(&nginx, tenant, priority, count));
    let workers: HashSet<_> = get_queue_log_lines(&nginx)
        .iter()
        .map(|line| parse_worker_pid(line))
        .collect();
    assert!(workers.len() > 1);
    let order = drain_and_get_order(&backend, &latch, 12);
    assert_eq!(order, "/d0/d1/a0/b0/c0/a1/b1/a2/b2/a3/a4/a5");
}

#[test]
fn displaces_lower_priority_or_larger_tenant_when_queue_is_full() {
    let (nginx, backend, latch, _slot_holder) = start_fair_queue("4 timeout=1m");
    let mut heavy_waiters = enqueue_for_tenant(&nginx, "a", "0", 4);
    assert_eq!(
        get_outcome(&nginx.send(&build_tenant_request("a", "0", 9))),
        (503, "exhausted")
    );

    let _light_waiters = enqueue_for_tenant(&nginx, "b", "0", 1);
    let displaced_response = heavy_waiters[3].read();
    assert_eq!(get_outcome(&displaced_response), (503, "exhausted"));
    assert_eq!(displaced_response.parse_integer_header("Retry-After"), 1);
    assert!(wait_for_access_log(&nginx, "/a3").starts_with("503 REJECTED upstream slot"));

    let _priority_waiters = enqueue_for_tenant(&nginx, "c", "7", 1);
    assert_eq!(heavy_waiters[2].read().status, 503);
    assert_eq!(drain_and_get_order(&backend, &latch, 4), "/c0/a0/b0/a1");

    let metrics = nginx.get("/metrics").text();
    for expected_line in [
        r#"queue_refused_total{upstream="origin",priority="0",reason="displaced"} 2"#,
        r#"queue_refused_total{upstream="origin",priority="0",reason="full"} 1"#,
        r#"queue_refused_total{upstream="origin",priority="7",reason="full"} 0"#,
        r#"queue_priority_wait_seconds_count{upstream="origin",priority="7"} 1"#,
        r#"queue_priority_wait_seconds_count{upstream="origin",priority="0"} 5"#,
        r#"queue_wait_seconds_count{upstream="origin"} 6"#,
    ] {
        assert!(
            metrics.contains(&format!("{expected_line}\n")),
            "{expected_line}\n{metrics}"
        );
    }
}

#[test]
fn counts_queue_timeout_by_priority() {
    let (nginx, _backend, _latch, _slot_holder) = start_fair_queue("4 timeout=50ms");
    assert_eq!(nginx.send(&build_tenant_request("a", "3", 0)).status, 503);
    let expected_line = r#"queue_refused_total{upstream="origin",priority="3",reason="timeout"} 1"#;
    assert!(nginx.get("/metrics").text().contains(expected_line));
}

#[test]
fn treats_conflicting_tenant_headers_as_one_tenant() {
    let (nginx, backend, latch, _slot_holder) = start_fair_queue("50 timeout=1m");
    let build_ambiguous_request =
        |index: usize| build_tenant_request("a", "0", index).header("X-Tenant", index.to_string());
    let _heavy_waiters: Vec<_> = (0..3)
        .map(|index| enqueue_request(&nginx, &build_ambiguous_request(index)))
        .collect();
    let _light_waiters = enqueue_for_tenant(&nginx, "b", "0", 1);
    assert_eq!(drain_and_get_order(&backend, &latch, 4), "/a0/b0/a1/a2");
}

#[test]
fn orders_waiters_across_upstreams_that_share_zone() {
    let (backend, latch) = Backend::start_blocking();
    let gate = "origin_limit zone=slot;
                origin_limit_queue 50 timeout=1m priority=$http_x_priority fair=$http_x_tenant;";
    let second_upstream = format!("upstream second {{ server {}; {gate} }}", backend.addr());
    let nginx = super::build_gate_config(
        backend.addr(),
        gate,
        "location /b { proxy_pass http://second; }",
    );
    let nginx = nginx.set("HTTP", second_upstream).start();
    // The first iteration advances the round counter of the first upstream only.
    for tenants in [&["a"][..], &["a", "b"]] {
        latch.close();
        let (mut slot_holder, initial_count) = (
            send_held_request(&nginx, &backend, &Request::get("/hold")),
            backend.request_count(),
        );
        let mut waiters: Vec<_> = tenants
            .iter()
            .flat_map(|tenant| enqueue_for_tenant(&nginx, tenant, "0", 3))
            .collect();
        latch.open();
        slot_holder.read();
        assert!(waiters.iter_mut().all(|waiter| waiter.read().status == 200));
        let expected = ["/a0/a1/a2", "/a0/b0/a1/b1/a2/b2"][tenants.len() - 1];
        assert_eq!(
            get_received_targets(&backend)[initial_count..].concat(),
            expected
        );
    }
}

#[test]
fn enforces_fleet_concurrency_through_reload_worker_kills_and_failover() {
    let result = sharing::run_scenario(Proxy::Gate, Scenario::Faults, 2.0);
    assert!(
        (CONCURRENCY_LIMIT / 2..=CONCURRENCY_LIMIT)
            .contains(&result.compute_peak_concurrency(ENTIRE_RUN))
    );
}
