//! Ending a stream at its key's limit.

use std::io::Read;

use testbed::run_concurrently;

use super::*;

const CUTOFF: &str = "origin_limit zone=z meter=tokens cutoff;";

fn parse_last_event(body: &str) -> Value {
    let line = body.trim_end().lines().last().unwrap();
    serde_json::from_str(line.strip_prefix("data:").unwrap_or(line)).unwrap()
}

#[test]
fn ends_each_api_with_an_error_event_and_closes_the_backend() {
    let server = ModelServer::start();
    let nginx = build_config(&server, None, "quota=3000r/h", CUTOFF).start();
    let mut connection = nginx.connect();
    for (index, path) in STREAM_PATHS.into_iter().enumerate() {
        // The response ends normally, so the client's connection stays usable.
        let body = connection
            .send(&build_stream_request(path, path, 300_000))
            .text();
        assert!(
            parse_last_event(&body)["error"]
                .to_string()
                .contains("zone z: over_limit")
        );
        let token_count = body.matches("\"word\"").count() as u64;
        let usage = get_initial_usage(path) + token_count;
        assert!((3000..=3008).contains(&usage), "{path}: {usage}");
        wait_for_usage(&nginx, path, usage);
        wait_until("the backend's connection to close", || {
            server.get_aborted_count() == index + 1
        });
    }
    nginx.wait_for_log("cutting off a stream (over_limit) by zone \"z\"");
    assert!(
        nginx
            .get("/metrics")
            .text()
            .contains("cutoffs_total{model=\"large-1\"} 5\n")
    );
}

#[test]
fn holds_parallel_streams_to_one_budget() {
    const LIMIT: u64 = 30_000;
    let (server, redis) = (ModelServer::start(), Redis::start());
    // Only a second node's overshoot depends on how quickly Redis replies.
    for (redis, node_count, max_percent) in [
        (None, 1, 105),
        (Some(&redis), 1, 105),
        (Some(&redis), 2, 140),
    ] {
        let key = format!("key{node_count}");
        let quota = format!("quota={LIMIT} period=month");
        let start_node = |_| {
            build_config(&server, redis, &quota, CUTOFF)
                .workers(2)
                .start()
        };
        let nodes = Vec::from_iter((0..node_count).map(start_node));
        let token_counts = run_concurrently(20, |index| {
            let request =
                build_stream_request(CHAT_PATH, &key, 30_000).header("X-Interval-Us", "200");
            let response = nodes[index % node_count].send(&request);
            assert!(parse_last_event(&response.text())["error"].is_object());
            (response.status == 200)
                .then(|| 100 + response.text().matches("\"word\"").count() as u64)
        });
        let total: u64 = token_counts.iter().flatten().sum();
        assert!(
            (LIMIT * 80 / 100..=LIMIT * max_percent / 100).contains(&total),
            "{total}"
        );
        wait_for_usage(&nodes[0], &key, total);
    }
}

#[test]
fn ends_the_stream_of_a_banned_key() {
    let server = ModelServer::start();
    let nginx = build_config(&server, None, MONTHLY_QUOTA, CUTOFF).start();
    let request = build_stream_request(CHAT_PATH, "a", 500).header("Connection", "close");
    let mut connection = open_paused_stream(&nginx, request, 10);
    call_api(
        &nginx,
        json!({"action": "ban", "zone": "z", "key": "a", "for": "10m"}),
    );
    server.latch().open();
    let mut rest = String::new();
    connection.stream().read_to_string(&mut rest).unwrap();
    assert!(
        rest.contains("\"code\":\"banned\"") && rest.matches('~').count() <= 8,
        "{rest}"
    );
}

#[test]
fn lets_a_stream_finish_without_cutoff_or_in_a_dry_run() {
    let server = ModelServer::start();
    for parameters in ["", "cutoff dry_run"] {
        let directives = format!("origin_limit zone=z meter=tokens {parameters};");
        let nginx = build_config(&server, None, "quota=1500r/h", &directives).start();
        assert!(
            nginx
                .send(&build_stream_request(CHAT_PATH, "a", 2000))
                .text()
                .ends_with("[DONE]\n\n")
        );
        wait_for_usage(&nginx, "a", 2100);
    }
}

#[test]
fn cuts_a_stream_that_outruns_a_rate() {
    let server = ModelServer::start();
    let directives = "origin_limit zone=z burst=2999 nodelay meter=tokens cutoff;";
    let nginx = build_config(&server, None, "rate=1r/m", directives).start();
    let body = nginx
        .send(&build_stream_request(CHAT_PATH, "a", 10_000))
        .text();
    assert!((2900..=2908).contains(&body.matches("\"word\"").count()));
}
