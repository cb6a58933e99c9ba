//! The gate's queue, across workers.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use testbed::process::{Pid, Signal, is_running};
use testbed::{Backend, Connection, Nginx, Request, run_concurrently, wait_for, wait_until};

use super::{
    SINGLE_SLOT_GATE, build_gate_config, enqueue_request, get_outcome, get_queue_log_lines,
    get_received_targets, parse_worker_pid, send_held_request, start_with_slot_held,
    wait_for_access_log,
};

fn enqueue_requests(nginx: &Nginx, count: usize) -> Vec<Connection> {
    let build_request = |index| Request::get(format!("/{index}"));
    (0..count)
        .map(|index| enqueue_request(nginx, &build_request(index)))
        .collect()
}

#[test]
fn admits_waiters_in_fifo_order_across_workers() {
    let (nginx, backend, latch, _slot_holder) = start_with_slot_held(SINGLE_SLOT_GATE, "");
    let mut waiters = enqueue_requests(&nginx, 40);
    let workers: HashSet<Pid> = get_queue_log_lines(&nginx)
        .iter()
        .map(|line| parse_worker_pid(line))
        .collect();
    assert!(workers.len() > 1);
    assert_eq!(backend.request_count(), 1);

    latch.open();
    for waiter in &mut waiters {
        assert_eq!(get_outcome(&waiter.read()), (200, "delayed"));
    }
    let expected: Vec<String> = (0..40).map(|index| format!("/{index}")).collect();
    assert_eq!(get_received_targets(&backend)[1..], expected);
    assert_eq!(backend.peak_in_flight(), 1);
    let expected_line = format!("200 DELAYED upstream slot [200] [{}]", backend.addr());
    assert_eq!(wait_for_access_log(&nginx, "/7"), expected_line);
}

#[test]
fn wakes_waiter_on_slot_release_before_recheck() {
    let (nginx, _backend, latch, _slot_holder) = start_with_slot_held(SINGLE_SLOT_GATE, "");
    let mut waiters = enqueue_requests(&nginx, 100);
    let start = Instant::now();
    latch.open();
    assert!(waiters.iter_mut().all(|waiter| waiter.read().status == 200));
    // Without wakeups, about 75 hand-offs between workers would each wait for a recheck, about 10 s
    // in total.
    assert!(start.elapsed() < Duration::from_secs(5));
}

#[test]
fn enforces_queue_capacity_across_workers() {
    let gate = "origin_limit zone=slot; origin_limit_queue 6 timeout=1m;";
    let (nginx, _backend, latch, _slot_holder) = start_with_slot_held(gate, "");
    let mut waiters = enqueue_requests(&nginx, 6);
    for _ in 0..20 {
        let rejection = nginx.get("/");
        assert_eq!(
            (
                get_outcome(&rejection),
                rejection.parse_integer_header("Retry-After")
            ),
            ((503, "exhausted"), 1)
        );
    }
    latch.open();
    assert!(waiters.iter_mut().all(|waiter| waiter.read().status == 200));
}

#[test]
fn applies_queue_timeout_and_not_proxy_timeouts() {
    let gate = "origin_limit zone=slot; origin_limit_queue 6 timeout=1500ms;";
    let short_timeout_location = "location /short_timeout {
        proxy_pass http://origin; proxy_connect_timeout 700ms; proxy_next_upstream_timeout 1ms;
    }";
    let (nginx, backend, _latch, _slot_holder) = start_with_slot_held(gate, short_timeout_location);
    let (mut client, start) = (nginx.connect(), Instant::now());
    assert_eq!(
        get_outcome(&client.send(&Request::get("/short_timeout"))),
        (503, "exhausted")
    );
    assert!(start.elapsed() >= Duration::from_millis(1490));
    assert_eq!(client.send(&Request::get("/short_timeout")).status, 503);
    assert_eq!(backend.request_count(), 1);
}

#[test]
fn reports_queue_time_separately_from_upstream_time() {
    let location = "location /timed {
        proxy_pass http://origin; add_header X-Times '$origin_limit_delay $upstream_header_time';
    }";
    let (nginx, _backend, latch, _slot_holder) = start_with_slot_held(SINGLE_SLOT_GATE, location);
    let (start, mut waiter) = (
        Instant::now(),
        enqueue_request(&nginx, &Request::get("/timed")),
    );
    std::thread::sleep(Duration::from_millis(300));
    latch.open();
    let response = waiter.read();
    let times = response.header("X-Times").unwrap().split(' ');
    let times: Vec<f64> = times.map(|time| time.parse().unwrap()).collect();
    assert!(times[0] >= 0.29, "{times:?}");
    assert!(
        times[0] + times[1] < start.elapsed().as_secs_f64() + 0.1,
        "{times:?}"
    );
}

#[test]
fn rejects_immediately_when_wait_exceeds_timeout() {
    let backend = Backend::start_ok();
    let gate = "origin_limit zone=quota_1; origin_limit_queue 6 timeout=5m;";
    let nginx = build_gate_config(backend.addr(), gate, "").start();
    nginx.get("/");
    assert!(nginx.get("/").parse_integer_header("Retry-After") > 3000);
    assert_eq!(get_queue_log_lines(&nginx), [""; 0]);
}

#[test]
fn rejects_cost_above_limit_without_blocking_queue() {
    for zone in ["slot", "paced", "quota_2"] {
        let backend = Backend::start_ok();
        let gate =
            format!("origin_limit zone={zone} cost=$arg_cost; origin_limit_queue 6 timeout=5m;");
        let nginx = build_gate_config(backend.addr(), &gate, "").start();
        assert_eq!(
            get_outcome(&nginx.get("/?cost=3")),
            (503, "exhausted"),
            "{zone}"
        );
        assert_eq!(get_outcome(&nginx.get("/")), (200, "passed"), "{zone}");
    }
}

#[test]
fn dequeues_waiters_at_configured_rate() {
    let backend = Backend::start_ok();
    let gate = "origin_limit zone=paced; origin_limit_queue 30 timeout=1m;";
    let nginx = build_gate_config(backend.addr(), gate, "proxy_next_upstream off;").start();
    let start = Instant::now();
    assert_eq!(run_concurrently(21, |_| nginx.get("/").status), [200; 21]);
    assert!(start.elapsed() >= Duration::from_millis(990));
}

#[test]
fn dequeues_request_on_client_disconnect() {
    let gate = "origin_limit zone=slot; origin_limit_queue 1 timeout=1m;";
    let (nginx, backend, latch, _slot_holder) = start_with_slot_held(gate, "");
    let close_connection: fn(Connection) = drop;
    let disconnect_cases = [
        ("/closes", close_connection),
        ("/resets", Connection::abort),
        ("/cached", close_connection),
    ];
    for (path, disconnect) in disconnect_cases {
        disconnect(enqueue_request(&nginx, &Request::get(path)));
        assert!(wait_for_access_log(&nginx, path).starts_with("499"));
    }
    let mut connected_client = enqueue_request(&nginx, &Request::get("/connected"));
    latch.open();
    assert_eq!(connected_client.read().status, 200);
    assert_eq!(get_received_targets(&backend), ["/hold", "/connected"]);
}

#[test]
fn does_not_block_other_keys_behind_per_key_waiter() {
    let (backend, latch) = Backend::start_blocking();
    let gate =
        "origin_limit zone=quota_10; origin_limit zone=per_user; origin_limit_queue 9 timeout=1m;";
    let nginx = build_gate_config(backend.addr(), gate, "").start();
    let build_user_request = |user: &str, path: &str| Request::get(path).header("X-User", user);
    let _slot_holder = send_held_request(&nginx, &backend, &build_user_request("heavy", "/hold"));
    let mut waiter = enqueue_request(&nginx, &build_user_request("heavy", "/"));
    assert_eq!(
        get_outcome(&nginx.send(&build_user_request("light", "/"))),
        (200, "passed")
    );
    latch.open();
    assert_eq!(get_outcome(&waiter.read()), (200, "delayed"));
}

#[test]
fn does_not_block_other_zone_with_the_same_key() {
    let (backend, latch) = Backend::start_blocking();
    let other_gate = format!(
        "upstream other {{ origin_limit zone=quota_10; origin_limit_queue 9 timeout=1m; server {}; }}",
        backend.addr()
    );
    let other_location = "location /other { proxy_pass http://other; }";
    let nginx = build_gate_config(backend.addr(), SINGLE_SLOT_GATE, other_location)
        .set("HTTP", other_gate)
        .start();
    let _slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
    let mut waiter = enqueue_request(&nginx, &Request::get("/"));
    assert_eq!(get_outcome(&nginx.get("/other")), (200, "passed"));
    latch.open();
    assert_eq!(get_outcome(&waiter.read()), (200, "delayed"));
}

#[test]
fn wakes_waiter_when_location_releases_slot() {
    let (backend, latch) = Backend::start_blocking();
    let ungated_location = format!(
        "location /hold {{ origin_limit zone=slot; proxy_pass http://{}; }}",
        backend.addr()
    );
    let nginx = build_gate_config(backend.addr(), SINGLE_SLOT_GATE, &ungated_location).start();
    let _slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
    let mut waiter = enqueue_request(&nginx, &Request::get("/"));
    latch.open();
    assert_eq!(get_outcome(&waiter.read()), (200, "delayed"));
}

#[test]
fn reuses_location_slot_at_gate() {
    let limited_location = "location /hold { origin_limit zone=slot; proxy_pass http://origin; }";
    let (nginx, backend, latch, mut slot_holder) =
        start_with_slot_held(SINGLE_SLOT_GATE, limited_location);
    let mut waiter = enqueue_request(&nginx, &Request::get("/"));
    latch.open();
    assert_eq!(
        (slot_holder.read().status, waiter.read().status),
        (200, 200)
    );
    assert_eq!(backend.peak_in_flight(), 1);
}

#[test]
fn preserves_order_and_capacity_across_reload() {
    let gate = "origin_limit zone=slot; origin_limit_queue 6 timeout=1m;";
    let (nginx, backend, latch, _slot_holder) = start_with_slot_held(gate, "");
    let mut waiters = enqueue_requests(&nginx, 4);
    let old_workers = nginx.worker_pids();
    nginx.reload();
    waiters.extend(["/4", "/5"].map(|path| enqueue_request(&nginx, &Request::get(path))));
    assert_eq!(nginx.get("/6").status, 503);

    latch.open();
    assert!(waiters.iter_mut().all(|waiter| waiter.read().status == 200));
    assert_eq!(
        get_received_targets(&backend),
        ["/hold", "/0", "/1", "/2", "/3", "/4", "/5"]
    );
    wait_until("the old workers to exit", || {
        !old_workers.iter().copied().any(is_running)
    });
}

#[test]
fn drains_queue_on_graceful_shutdown() {
    let (mut nginx, _backend, latch, _slot_holder) = start_with_slot_held(SINGLE_SLOT_GATE, "");
    let mut waiters = enqueue_requests(&nginx, 8);
    nginx.send_signal(Signal::SIGQUIT);
    wait_until("the shutdown", || {
        nginx.find_log_lines("gracefully shutting down").len() >= 4
    });
    latch.open();
    assert!(waiters.iter_mut().all(|waiter| waiter.read().status == 200));
    nginx.quit();
}

#[test]
fn closes_waiters_at_worker_shutdown_timeout() {
    let (backend, _latch) = Backend::start_blocking();
    let config = build_gate_config(backend.addr(), SINGLE_SLOT_GATE, "").workers(1);
    let mut nginx = config.main("worker_shutdown_timeout 100ms;").start();
    let mut clients = vec![send_held_request(&nginx, &backend, &Request::get("/hold"))];
    clients.extend(enqueue_requests(&nginx, 3));
    nginx.quit();
    assert!(clients.iter_mut().all(|client| client.try_read().is_err()));
}

#[test]
fn reclaims_queue_entries_and_slot_of_killed_workers() {
    let gate = "origin_limit zone=slot; origin_limit_queue 5 timeout=1m;";
    let (nginx, _backend, _latch, _slot_holder) = start_with_slot_held(gate, "");
    let _waiters = enqueue_requests(&nginx, 5);
    for worker in nginx.worker_pids() {
        nginx.kill_worker(worker);
    }
    assert_eq!(run_concurrently(5, |_| nginx.get("/").status), [200; 5]);
}

#[test]
fn skips_waiter_of_stopped_worker() {
    let (backend, latch) = Backend::start_blocking();
    let pid_location = "location /pid { return 200 $pid; }";
    let nginx = build_gate_config(backend.addr(), SINGLE_SLOT_GATE, pid_location).start();
    let workers = nginx.worker_pids();
    let [mut slot_holder, mut first_client, mut second_client] = [0, 1, 2].map(|index| {
        wait_for("a connection to that worker", || {
            let mut client = nginx.connect();
            let pid = client.send(&Request::get("/pid")).text();
            (pid == workers[index].to_string()).then_some(client)
        })
    });
    slot_holder.write(&Request::get("/hold"));
    wait_until("the slot to be taken", || backend.in_flight_count() == 1);
    for client in [&mut first_client, &mut second_client] {
        super::run_and_wait_until_queued(&nginx, || client.write(&Request::get("/")));
    }
    testbed::process::send_signal(workers[1], Signal::SIGSTOP);
    latch.open();
    assert_eq!(second_client.read().status, 200);
    testbed::process::send_signal(workers[1], Signal::SIGCONT);
    assert_eq!(first_client.read().status, 200);
}
