//! `client_body_early_read` and predicate locations, which nginx has had since 1.31.5.

use std::io::Write;

use serde_json::json;
use testbed::redis::Redis;
use testbed::{Backend, Config, Connection, Nginx, Request, requires, wait_until};

const SMALL_BODY_SIZE: usize = 10;
/// Exceeds `client_body_buffer_size`, so nginx writes the body to a temporary file.
const LARGE_BODY_SIZE: usize = 200_000;

fn build_config(http: &str, server: &str) -> Config {
    Config::new(format!(
        "origin_limit_zone $arg_key zone=edge:64k   quota=2r/h;
         origin_limit_zone $arg_key zone=origin:64k quota=2r/h tier=origin;
         {http}
         server {{ listen @ADDR@; {server} }}"
    ))
}

fn get_statuses(nginx: &Nginx, target: &str, request_count: usize) -> Vec<u16> {
    nginx.collect_statuses(&Request::get(target), request_count)
}

#[requires(early_body_read)]
#[test]
fn early_read_preserves_the_body_and_the_connection_under_every_limit() {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    let nginx = build_config(
        "origin_limit_redis main @REDIS@ timeout=20s;
         origin_limit_zone $arg_key zone=shared:64k quota=2r/h redis=main;
         origin_limit_zone $arg_key zone=paced:64k  rate=20r/s;
         origin_limit_zone $arg_key zone=slot:64k   concurrency=1;",
        "client_body_early_read on;
         location /edge   { origin_limit zone=edge;          proxy_pass http://@BACKEND@; }
         location /origin { origin_limit zone=origin;        proxy_pass http://@BACKEND@; }
         location /shared { origin_limit zone=shared;        proxy_pass http://@BACKEND@; }
         location /paced  { origin_limit zone=paced burst=9; proxy_pass http://@BACKEND@; }
         location /slot   { origin_limit zone=slot;          proxy_pass http://@BACKEND@; }",
    )
    .set("REDIS", redis.url())
    .set("BACKEND", backend.addr())
    .start();
    let mut connection = nginx.connect();
    for body_size in [SMALL_BODY_SIZE, LARGE_BODY_SIZE] {
        let body = vec![b'x'; body_size];
        for (path, expected_statuses) in [
            ("/edge", [200, 200, 429]),
            ("/origin", [200, 200, 429]),
            ("/shared", [200, 200, 429]),
            ("/paced", [200; 3]),
            ("/slot", [200; 3]),
        ] {
            let request = Request::post(format!("{path}?key={body_size}"), body.clone());
            let previous_count = backend.request_count();
            let statuses = [(); 3].map(|()| connection.send(&request).status);
            assert_eq!(statuses, expected_statuses, "{path} {body_size}");
            let received = backend.get_received_requests().split_off(previous_count);
            let admitted_count = statuses.iter().filter(|&&status| status == 200).count();
            assert_eq!(received.len(), admitted_count, "{path} {body_size}");
            assert!(received.iter().all(|request| request.body == body));
        }
    }
}

#[requires(early_body_read)]
#[test]
fn early_read_makes_the_body_usable_as_a_key_and_charges_no_incomplete_request() {
    let nginx = build_config(
        "origin_limit_zone $request_body zone=body:64k quota=1r/h;",
        "client_body_early_read on;
         location / { origin_limit zone=body; origin_limit zone=edge; return 204; }",
    )
    .start();
    let mut aborted_connection = nginx.connect();
    let request_bytes = Request::post("/?key=a", "alice").to_bytes();
    let socket = aborted_connection.stream().get_mut();
    socket
        .write_all(&request_bytes[..request_bytes.len() - 1])
        .unwrap();
    drop(aborted_connection);
    nginx.wait_for_log("client prematurely closed");

    let statuses = ["alice", "alice", "bob", "carol"]
        .map(|body| nginx.send(&Request::post("/?key=a", body)).status);
    assert_eq!(statuses, [204, 429, 204, 429]);
}

#[requires(early_body_read)]
#[test]
fn early_read_body_reaches_the_backend_after_queueing_at_the_gate() {
    let (backend, latch) = Backend::start_blocking();
    let nginx = build_config(
        "origin_limit_zone all zone=slot:64k concurrency=1;
         upstream gated { server @BACKEND@; origin_limit zone=slot; origin_limit_queue 1 timeout=1m; }",
        "client_body_early_read on; location / { proxy_pass http://gated; }",
    )
    .set("BACKEND", backend.addr())
    .start();
    let mut slot_holder = nginx.connect();
    slot_holder.write(&Request::get("/hold"));
    wait_until("the slot to be acquired", || backend.in_flight_count() == 1);
    let body = vec![b'x'; LARGE_BODY_SIZE];
    let mut connections = [nginx.connect(), nginx.connect()];
    for connection in &mut connections {
        connection.write(&Request::post("/", body.clone()));
    }
    // One request is rejected only when the other is in the queue.
    nginx.wait_for_log("limiting fetches");
    latch.open();
    let mut statuses = connections.map(|mut connection| connection.read().status);
    statuses.sort();
    assert_eq!(statuses, [200, 503]);
    assert_eq!(backend.get_received_requests()[1].body, body);
}

#[requires(early_body_read)]
#[test]
fn api_reads_an_early_read_body_from_memory_or_a_file() {
    for buffering in [
        "",
        "client_body_buffer_size 1k;",
        "client_body_in_file_only clean;",
    ] {
        let nginx = build_config(
            "server {
                 listen @ADDR2@; client_body_early_read on; @BUFFERING@
                 location / { origin_limit_api write=on; }
             }",
            "location / { origin_limit zone=edge; empty_gif; }",
        )
        .set("BUFFERING", buffering)
        .start();
        assert_eq!(get_statuses(&nginx, "/?key=a", 3), [200, 200, 429]);
        let command = json!({"action": "reset", "zone": "edge", "key": "a"}).to_string();
        let request = Request::post("/", command + &" ".repeat(4_000))
            .header("Content-Type", "application/json");
        let response = Connection::open(nginx.addr2()).send(&request);
        assert_eq!(response.status, 200, "{buffering}: {}", response.text());
        assert_eq!(get_statuses(&nginx, "/?key=a", 3), [200, 200, 429]);
    }
}

#[requires(predicate_locations)]
#[test]
fn predicate_location_applies_its_limits_even_with_return() {
    let nginx = build_config(
        "",
        "location $arg_edge   { origin_limit zone=edge;   empty_gif; }
         location $arg_origin { origin_limit zone=origin; empty_gif; }
         location $arg_edge_return   { origin_limit zone=edge;   return 200; }
         location $arg_origin_return { origin_limit zone=origin; return 200; }
         location / { empty_gif; }",
    )
    .start();
    for name in ["edge", "origin", "edge_return", "origin_return"] {
        let send_requests =
            |value| get_statuses(&nginx, &format!("/?key={name}&{name}={value}"), 3);
        assert_eq!(send_requests(1), [200, 200, 429], "{name}");
        assert_eq!(send_requests(0), [200; 3], "{name}");
    }
}

#[requires(predicate_locations)]
#[test]
fn predicate_location_inherits_limits_like_a_prefix_location() {
    let nginx = build_config(
        "origin_limit_zone $arg_key zone=strict:64k quota=1r/h;",
        "origin_limit zone=edge;
         location $arg_inherited { empty_gif; }
         location $arg_parent {
             origin_limit zone=strict;
             origin_limit_status 418;
             location /prefix     { empty_gif; }
             location $arg_nested { empty_gif; }
         }",
    )
    .start();
    for (target, expected_statuses) in [
        ("/?key=a&inherited=1", [200, 200, 429]),
        ("/prefix?key=b&parent=1", [200, 418, 418]),
        ("/?key=c&parent=1&nested=1", [200, 418, 418]),
    ] {
        let statuses = get_statuses(&nginx, target, 3);
        assert_eq!(statuses, expected_statuses, "{target}");
    }
}

#[requires(predicate_locations)]
#[test]
fn predicate_on_the_limit_status_is_evaluated_again_after_an_internal_redirect() {
    let nginx = build_config(
        "",
        "location $origin_limit_status { return 200 $origin_limit_status; }
         location / { origin_limit zone=edge; error_page 429 /rejected; empty_gif; }",
    )
    .start();
    assert_eq!(get_statuses(&nginx, "/?key=a", 2), [200; 2]);
    let response = nginx.get("/?key=a");
    assert_eq!((response.status, &*response.text()), (429, "REJECTED"));
}
