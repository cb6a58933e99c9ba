//! A backend's budget in Redis.

use testbed::redis::Redis;
use testbed::{Backend, Config, Nginx, Port, Request, run_concurrently};

use super::nodes::{count_admitted, format_redis_with_long_timeout};

/// `/` goes to `backend`, and `/dead` to a closed port, both through `gate`.
fn start_gate_node(
    redis: &Redis,
    backend: &Backend,
    limit: &str,
    gate: &str,
    dead: &Port,
) -> Nginx {
    Config::new(format!(
        "origin_limit_redis main {};
         origin_limit_zone all zone=budget:1m {limit} redis=main;
         origin_limit_zone all zone=slots:1m concurrency=2;
         upstream live {{ server {}; origin_limit_status 429; {gate} }}
         upstream dead {{ server {}; origin_limit_status 429; {gate} }}
         server {{
             listen @ADDR@;
             location / {{ proxy_pass http://live; }}
             location /dead {{ proxy_pass http://dead; }}
         }}",
        format_redis_with_long_timeout(redis),
        backend.addr(),
        dead.addr()
    ))
    .workers(2)
    .start()
}

#[test]
fn nodes_share_a_budget_and_a_failed_connect_is_refunded() {
    let (redis, backend, dead) = (Redis::start(), Backend::start_ok(), Port::reserve());
    let nodes = [(); 3].map(|()| {
        start_gate_node(
            &redis,
            &backend,
            "quota=5r/h",
            "origin_limit zone=budget;",
            &dead,
        )
    });
    let mut connection = nodes[0].connect();
    assert!((0..8).all(|_| connection.send(&Request::get("/dead")).status == 502));
    // A worker sends its refunds ahead of its next debit.
    assert_eq!(connection.send(&Request::get("/")).status, 200);
    assert_eq!(count_admitted(&nodes, &Request::get("/"), 12), 4);
    assert_eq!(backend.request_count(), 5);
}

#[test]
fn queues_on_several_nodes_drain_at_the_shared_rate() {
    let (redis, backend, dead) = (Redis::start(), Backend::start_ok(), Port::reserve());
    let gate =
        "origin_limit zone=budget; origin_limit zone=slots; origin_limit_queue 100 timeout=25s;";
    let nodes = [(); 3].map(|()| start_gate_node(&redis, &backend, "rate=50r/s", gate, &dead));
    let started = std::time::Instant::now();
    assert_eq!(
        run_concurrently(45, |client| nodes[client % 3].get("/").status),
        [200; 45]
    );
    assert!(started.elapsed().as_millis() >= 44 * 20 - 1);
}

#[test]
fn example_configuration_shares_quota() {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    let example = || {
        Config::from_example("fleet.conf", backend.addr())
            .set("REDIS", format_redis_with_long_timeout(&redis))
    };
    let nodes = [(); 3].map(|()| example().start());
    assert_eq!(
        count_admitted(
            &nodes,
            &Request::get("/v1/").header("X-Api-Key", "alice"),
            120
        ),
        100
    );
    assert_eq!(backend.request_count(), 100);
}
