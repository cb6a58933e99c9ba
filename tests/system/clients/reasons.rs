//! `$origin_limit_reason`, the variables that name the key, and the same facts in the error log.

use testbed::{Backend, BackendResponse, Latch, wait_until};

use super::*;

const HEADERS: &str = "add_header X-Reason \"$origin_limit_reason|$origin_limit_label|$origin_limit_limit|$origin_limit_used\" always;
     add_header X-Id $origin_limit_id always;";

/// Returns `reason|label|limit|used`.
fn describe_response(nginx: &Nginx, target: &str) -> String {
    nginx.get(target).header("X-Reason").unwrap().to_owned()
}

fn send_action(nginx: &Nginx, body: Value) {
    let post =
        Request::post("/status", body.to_string()).header("Content-Type", "application/json");
    let response = send_to_api(nginx, &post);
    assert_eq!(response.status, 200, "{}", response.text());
}

#[test]
fn describes_refusals_of_a_zone_with_and_without_redis() {
    let redis = Redis::start();
    for sharing in ["", "redis=main slack=0%"] {
        let http = format!(
            "{} origin_limit_zone $arg_key zone=z:64k quota=3r/h tier=origin label=customer-$arg_key
                                  empty_key=reject {sharing};",
            format_redis_directive(&redis)
        );
        let server =
            format!("{HEADERS} location / {{ origin_limit zone=z cost=$arg_cost; empty_gif; }}");
        let nginx = build_site_config(&http, &server).start();
        send_action(
            &nginx,
            json!({"action": "ban", "zone": "z", "key": "b", "for": "1h"}),
        );
        send_action(
            &nginx,
            json!({"action": "override", "zone": "z", "key": "c", "limit": 1, "for": "1h"}),
        );
        for (query, expected) in [
            ("key=a&cost=2", "|customer-a|3|2"),
            ("key=a&cost=2", "over_limit|customer-a|3|2"),
            ("key=a", "|customer-a|3|3"),
            ("key=a&cost=4", "exceeds_limit|customer-a|3|3"),
            ("key=b", "banned|customer-b|3|"),
            ("key=c", "|customer-c|1|1"),
            ("key=c", "over_override|customer-c|1|1"),
            ("key=a&key=b", "ambiguous_key|||"),
            ("", "missing_key|||"),
        ] {
            assert_eq!(
                describe_response(&nginx, &format!("/?{query}")),
                expected,
                "{query} {sharing}"
            );
        }
        let id = nginx.get("/?key=b").header("X-Id").unwrap().to_owned();
        assert_eq!(call_api(&nginx, "lookup", "z", "b")["id"], id);
        nginx.wait_for_log(&format!(
            "refusing a banned key by zone \"z\", reason: banned, id: {id}, label: \"customer-b\", client: 127.0.0.1,"
        ));
        assert_eq!(nginx.get("/").header("X-Id"), None);
    }
}

#[test]
fn names_fallback_share_while_redis_is_down() {
    let closed_port = testbed::Port::reserve();
    let http = format!(
        "origin_limit_redis main redis://{} nodes=4;
         origin_limit_zone $origin_limit_addr zone=z:64k quota=8r/h redis=main;",
        closed_port.addr()
    );
    let server = format!("{HEADERS} location / {{ origin_limit zone=z; empty_gif; }}");
    let nginx = build_site_config(&http, &server).start();
    assert_eq!(
        nginx.collect_statuses(&Request::get("/"), 3),
        [200, 200, 429]
    );
    let description = describe_response(&nginx, "/");
    assert!(
        description.starts_with("fallback_share|127.0.0.1|"),
        "{description}"
    );
}

#[test]
fn describes_refusals_at_the_gate() {
    let latch = Latch::default();
    let backend_latch = latch.clone();
    let backend = Backend::start(move |request| match &*request.target {
        "/paused" => BackendResponse::status(429).header("Retry-After", 60),
        "/brief/hold" => {
            backend_latch.wait();
            BackendResponse::ok()
        }
        _ => BackendResponse::ok(),
    });
    let nginx = build_site_config(
        "origin_limit_zone all zone=slot:64k   concurrency=1 label=gpu;
         origin_limit_zone all zone=hourly:64k quota=1r/h;
         origin_limit_zone all zone=paused:64k quota=9r/h;
         upstream brief  { server @BACKEND@; origin_limit zone=slot;   origin_limit_queue 1 timeout=20ms; }
         upstream small  { server @BACKEND@; origin_limit zone=slot;   origin_limit_queue 1 timeout=1m priority=$arg_p; }
         upstream hourly { server @BACKEND@; origin_limit zone=hourly; origin_limit_queue 1; }
         upstream paused { server @BACKEND@; origin_limit zone=paused; origin_limit_queue 1; origin_limit_backoff zone=paused; }",
        &format!("{HEADERS} location ~ ^/(\\w+) {{ proxy_pass http://$1; }}"),
    )
    .set("BACKEND", backend.addr())
    .start();
    let [mut holder, mut waiter, mut displacer] = [(); 3].map(|()| nginx.connect());
    holder.write(&Request::get("/brief/hold"));
    wait_until("the slot to be held", || backend.in_flight_count() == 1);
    assert_eq!(describe_response(&nginx, "/brief"), "queue_timeout|gpu|1|1");
    waiter.write(&Request::get("/small"));
    wait_until("the second waiter", || {
        nginx.find_log_lines("queueing fetch").len() == 2
    });
    assert!(describe_response(&nginx, "/small").starts_with("queue_full|gpu|1|"));
    displacer.write(&Request::get("/small?p=1"));
    assert_eq!(waiter.read().header("X-Reason"), Some("queue_full|gpu|1|1"));
    latch.open();

    // No wait in the queue could help, so the limit itself is the reason.
    assert_eq!(describe_response(&nginx, "/hourly"), "||1|1");
    assert_eq!(describe_response(&nginx, "/hourly"), "over_limit||1|1");
    assert_eq!(describe_response(&nginx, "/paused"), "||9|1");
    assert_eq!(describe_response(&nginx, "/paused"), "backoff||9|");
    nginx.wait_for_log("limiting fetches by zone \"paused\", reason: backoff, id: ");
}

#[test]
fn escapes_label_in_the_error_log() {
    let nginx = build_site_config(
        "origin_limit_zone all zone=z:64k quota=1r/h tier=origin label=$uri;",
        "location / { origin_limit zone=z; empty_gif; }",
    )
    .start();
    nginx.collect_statuses(&Request::get("/%22,%20client:%20192.0.2.1%0A"), 2);
    nginx.wait_for_log(r#"label: "/\x22\x2C client: 192.0.2.1\x0A", client: 127.0.0.1,"#);
}
