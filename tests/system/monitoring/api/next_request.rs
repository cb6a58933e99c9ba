//! A lookup's prediction of a key's next request, compared with that request.

use testbed::{FakeClock, wait_until};

use super::*;

#[track_caller]
fn send_query(nginx: &Nginx, action: &str, mut query: Value) -> Response {
    (query["action"], query["zone"]) = (action.into(), "api".into());
    send_to_api(nginx, &build_json_post("/status", query))
}

/// Returns the lookup's `passes`, `reason` and `unknown`.
#[track_caller]
fn predict(nginx: &Nginx, query: Value) -> Value {
    let lookup = send_query(nginx, "lookup", query).json();
    json!([lookup["passes"], lookup["reason"], lookup["unknown"]])
}

#[test]
fn prediction_equals_next_response_under_random_traffic_and_writes() {
    let redis = Redis::start();
    let limits = [
        (
            "quota=$arg_plan default=4 window=1h",
            "cost=$arg_cost",
            ["3", "7", "0", "unlimited"],
        ),
        (
            "quota=$arg_plan default=4 period=month",
            "cost=$arg_cost",
            ["3", "7", "0", "unlimited"],
        ),
        (
            "rate=$arg_plan default=1r/h",
            "cost=$arg_cost burst=$arg_burst nodelay",
            ["2r/h", "1r/d", "0", "unlimited"],
        ),
    ];
    for (seed, (zone, limit, plans)) in limits.into_iter().enumerate() {
        for sharing in ["", "redis=main slack=0"] {
            let nginx = build_site_config(
                &format!(
                    "origin_limit_redis main {} timeout=5s;
                     origin_limit_zone $arg_key zone=api:1m {zone} tier=origin {sharing};",
                    redis.url()
                ),
                &format!("location / {{ origin_limit zone=api {limit}; empty_gif; }}"),
            )
            .start();
            let (mut rng, mut reasons) = (fastrand::Rng::with_seed(seed as u64), Vec::new());
            for _ in 0..150 {
                let key_index = rng.usize(..plans.len());
                let (key, plan, cost) = (format!("k{key_index}"), plans[key_index], rng.u64(1..4));
                let burst = limit.contains("burst").then(|| rng.u32(..6));
                match rng.u8(..40) {
                    0 | 1 => send_query(&nginx, "ban", json!({"key": key, "for": "1h"})),
                    2..=5 => send_query(&nginx, "unban", json!({"key": key})),
                    6..=8 => send_query(
                        &nginx,
                        "override",
                        json!({"key": key, "limit": 5, "for": "1h"}),
                    ),
                    9 => send_query(&nginx, "override", json!({"key": key, "limit": null})),
                    _ => {
                        let query =
                            json!({"key": key, "quota": plan, "cost": cost, "burst": burst});
                        let prediction = predict(&nginx, query.clone());
                        let burst = burst.unwrap_or(0);
                        let response = nginx.get(&format!(
                            "/?key={key}&plan={plan}&cost={cost}&burst={burst}"
                        ));
                        assert_eq!(
                            prediction[0],
                            response.status == 200,
                            "{zone} {sharing}: {query} {prediction}"
                        );
                        reasons.push(prediction[1].clone());
                        response
                    }
                };
            }
            for expected_reason in [
                json!(null),
                json!("over_limit"),
                json!("banned"),
                json!("exceeds_limit"),
                json!("over_override"),
            ] {
                assert!(
                    reasons.contains(&expected_reason),
                    "{zone} {sharing}: {expected_reason}"
                );
            }
        }
    }
}

#[test]
fn names_only_the_parameters_that_the_decision_depends_on() {
    let clock = FakeClock::create_frozen();
    let nginx = build_site_config(
        "origin_limit_zone $arg_key zone=api:1m rate=1r/m;",
        "location /small { origin_limit zone=api burst=1 nodelay; empty_gif; }
         location /large { origin_limit zone=api burst=3 nodelay; empty_gif; }",
    )
    .clock(&clock)
    .start();
    let key = || json!({"key": "a"});
    assert_eq!(predict(&nginx, key()), json!([true, null, []]));
    assert_eq!(send_requests(&nginx, "/small?key=a", 3), [200, 200, 429]);
    assert_eq!(predict(&nginx, key()), json!([null, null, ["burst"]]));
    assert_eq!(
        predict(&nginx, json!({"key": "a", "burst": 1})),
        json!([false, "over_limit", []])
    );
    assert_eq!(send_requests(&nginx, "/large?key=a", 3), [200, 200, 429]);
    assert_eq!(predict(&nginx, key()), json!([false, "over_limit", []]));
    assert_eq!(
        send_query(&nginx, "lookup", key()).json()["retry_ms"],
        60_000
    );
}

#[test]
fn uses_the_configured_cost_and_marks_a_dry_run() {
    let nginx = build_site_config(
        "origin_limit_zone $arg_key zone=api:1m quota=10r/h;",
        "location / { origin_limit zone=api cost=4 dry_run; empty_gif; }",
    )
    .start();
    send_requests(&nginx, "/?key=a", 2);
    let lookup = send_query(&nginx, "lookup", json!({"key": "a"})).json();
    assert_eq!(
        json!([lookup["remaining"], lookup["passes"], lookup["dry_runs"]]),
        json!([2, false, "all"])
    );
}

#[test]
fn reports_the_fallback_share_while_redis_is_down() {
    let mut redis = Redis::start();
    let nginx = build_site_config(
        &format!(
            "origin_limit_redis main {} nodes=4;
             origin_limit_zone $arg_key zone=api:1m quota=8r/h tier=origin redis=main;",
            redis.url()
        ),
        "location / { origin_limit zone=api; empty_gif; }",
    )
    .start();
    redis.kill();
    wait_until("the outage", || {
        get_status(&nginx)["redis"][0]["up"] == false
    });
    assert_eq!(send_requests(&nginx, "/?key=a", 3), [200, 200, 429]);
    assert_eq!(
        predict(&nginx, json!({"key": "a"})),
        json!([false, "fallback_share", []])
    );
}

#[test]
fn looks_up_slots_in_redis_by_id_without_releasing_them() {
    let (redis, (backend, latch)) = (Redis::start(), Backend::start_blocking());
    let config = build_site_config(
        &format!(
            "origin_limit_redis main {} timeout=5s;
             origin_limit_zone $arg_key zone=api:1m concurrency=1 redis=main;",
            redis.url()
        ),
        &format!(
            "location / {{ origin_limit zone=api; proxy_pass http://{}; }}",
            backend.addr()
        ),
    );
    let nodes = [(); 2].map(|()| config.clone().start());
    let mut client = nodes[0].connect();
    client.write(&Request::get("/hold?key=a"));
    wait_until("the request to reach the backend", || {
        backend.in_flight_count() == 1
    });
    let id = send_query(&nodes[0], "lookup", json!({"key": "a"})).json()["id"].take();
    for nginx in &nodes {
        assert_eq!(
            predict(nginx, json!({"id": id})),
            json!([false, "over_limit", []])
        );
    }
    latch.open();
}

#[test]
fn rejects_ban_of_mismatched_key() {
    let nginx = build_one_zone_config("").start();
    send_requests(&nginx, "/?key=a", 1);
    let id = send_query(&nginx, "lookup", json!({"key": "a"})).json()["id"].take();
    for (key, expected_message) in [(id, "give it as id"), (json!("a "), "white space")] {
        let response = send_query(&nginx, "ban", json!({"key": key, "for": "1h"}));
        assert!(
            response.status == 400 && response.text().contains(expected_message),
            "{}",
            response.text()
        );
    }
    let response = send_query(
        &nginx,
        "ban",
        json!({"key": "0001020304050607", "for": "1h"}),
    );
    assert_eq!(response.status, 200);
}
