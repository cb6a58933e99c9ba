use std::fs;

use testbed::{FakeClock, project_root, run_concurrently, wait_until};

use super::*;

/// The value of one series, named without the common prefix.
fn get_metric(nginx: &Nginx, series: &str) -> Option<f64> {
    let (text, name) = (
        nginx.get("/metrics").text(),
        format!("origin_limiter_{series} "),
    );
    text.lines()
        .find_map(|line| line.strip_prefix(&name)?.parse().ok())
}

#[track_caller]
fn assert_metrics(nginx: &Nginx, expected: &[(&str, u32)]) {
    for &(series, value) in expected {
        assert_eq!(get_metric(nginx, series), Some(value.into()), "{series}");
    }
}

#[test]
fn counts_are_exact_across_workers_and_survive_a_reload_and_a_killed_worker() {
    let nginx = build_one_zone_config("").workers(4).start();
    assert_metrics(
        &nginx,
        &[(r#"rejected_total{zone="api",tier="origin"}"#, 0)],
    );
    run_concurrently(16, |client| {
        send_requests(&nginx, &format!("/?key=s3cret{client}"), 50)
    });
    nginx.reload();
    nginx.kill_worker(nginx.worker_pids()[0]);
    send_requests(&nginx, "/?key=s3cret0", 1);
    assert_metrics(
        &nginx,
        &[
            (r#"allowed_total{zone="api",tier="origin"}"#, 16 * 3),
            (r#"rejected_total{zone="api",tier="origin"}"#, 16 * 47 + 1),
            (r#"keys{zone="api"}"#, 16),
            (r#"limit{zone="api"}"#, 3),
        ],
    );
    assert!(get_metric(&nginx, r#"capacity{zone="api"}"#) >= Some(12_000.0));
    assert!(!nginx.get("/metrics").text().contains("s3cret"));
}

#[test]
fn counts_delays_and_dry_runs_separately() {
    let nginx = build_site_config(
        "origin_limit_zone all zone=paced:64k rate=1r/h;",
        "location /delay { origin_limit zone=paced burst=1; empty_gif; }
         location /dry   { origin_limit zone=paced; origin_limit_dry_run on; empty_gif; }",
    )
    .start();
    assert_eq!(send_requests(&nginx, "/dry", 3), [200; 3]);
    let mut waiting = nginx.connect();
    waiting.write(&Request::get("/delay"));
    wait_until("the delay", || {
        get_metric(&nginx, r#"delayed_total{zone="paced",tier="edge"}"#) == Some(1.0)
    });
    assert_metrics(
        &nginx,
        &[
            (r#"allowed_total{zone="paced",tier="edge"}"#, 1),
            (r#"dry_run_rejected_total{zone="paced",tier="edge"}"#, 2),
            (r#"rejected_total{zone="paced",tier="edge"}"#, 0),
        ],
    );
}

#[test]
fn reports_evictions_and_key_expiry() {
    let clock = FakeClock::create_frozen();
    let zone = "origin_limit_zone $args zone=z:32k quota=1r/m;";
    let nginx = build_site_config(zone, "location / { origin_limit zone=z; empty_gif; }")
        .clock(&clock)
        .start();
    let mut connection = nginx.connect();
    (0..900).for_each(|key| _ = connection.send(&Request::get(format!("/?{key}"))));
    let [keys, capacity, evictions] = ["keys", "capacity", "live_evictions_total"]
        .map(|name| get_metric(&nginx, &format!("{name}{{zone=\"z\"}}")).unwrap());
    assert!(
        evictions > 0.0 && keys > 0.9 * capacity && keys + evictions == 900.0,
        "{keys} and {evictions}"
    );
    clock.advance(std::time::Duration::from_secs(61));
    assert_metrics(&nginx, &[(r#"keys{zone="z"}"#, 0)]);
}

#[test]
fn reports_queue_slots_and_adaptive_limit() {
    let (redis, (backend, latch)) = (Redis::start(), Backend::start_blocking());
    let nginx = build_full_config(&redis, &backend).workers(2).start();
    let mut clients = [(); 3].map(|()| nginx.connect());
    clients
        .iter_mut()
        .for_each(|client| client.write(&Request::get("/fetch/hold")));
    wait_until("two to wait", || {
        get_metric(&nginx, r#"queue_depth{upstream="backend"}"#) == Some(2.0)
    });
    assert_metrics(
        &nginx,
        &[
            (r#"in_flight{zone="slots"}"#, 1),
            (r#"queue_capacity{upstream="backend"}"#, 5),
            (r#"adaptive_limit{zone="budget"}"#, 800),
        ],
    );
    latch.open();
    assert_eq!(clients.map(|mut client| client.read().status), [200; 3]);
    assert_metrics(
        &nginx,
        &[
            (r#"allowed_total{zone="slots",tier="upstream"}"#, 1),
            (r#"delayed_total{zone="slots",tier="upstream"}"#, 2),
            (r#"queue_wait_seconds_count{upstream="backend"}"#, 2),
        ],
    );
    assert_eq!(
        get_metric(&nginx, r#"allowed_total{zone="slots",tier="edge"}"#),
        None
    );
    assert_eq!(get_metric(&nginx, r#"adaptive_limit{zone="slots"}"#), None);
}

#[test]
fn reports_redis_outage_and_fallback_decisions() {
    let (mut redis, backend) = (Redis::start(), Backend::start_ok());
    let nginx = build_full_config(&redis, &backend).start();
    send_requests(&nginx, "/api?key=a", 1);
    assert_metrics(
        &nginx,
        &[
            (r#"redis_up{redis="main"}"#, 1),
            (r#"fallback_total{zone="api",tier="origin"}"#, 0),
        ],
    );
    assert!(get_metric(&nginx, r#"redis_latency_seconds_count{redis="main"}"#) >= Some(1.0));

    redis.kill();
    wait_until("the outage", || {
        get_metric(&nginx, r#"redis_up{redis="main"}"#) == Some(0.0)
    });
    send_requests(&nginx, "/api?key=b", 2);
    assert_metrics(
        &nginx,
        &[
            (r#"redis_outages_total{redis="main"}"#, 1),
            (r#"fallback_total{zone="api",tier="origin"}"#, 2),
        ],
    );
}

#[test]
fn format_follows_the_accept_header() {
    let nginx = build_one_zone_config("").start();
    for (accept, is_open_metrics) in [
        ("", false),
        ("*/*", false),
        ("text/plain;version=0.0.4", false),
        ("application/openmetrics-text;q=0", false),
        ("application/openmetrics-text;q=0.3, text/plain", false),
        ("Application/OpenMetrics-Text", true),
        (
            "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3,*/*;q=0.2",
            true,
        ),
    ] {
        let response = nginx.send(&Request::get("/metrics").header("Accept", accept));
        let content_type = response.header("Content-Type").unwrap();
        let expected_type = if is_open_metrics {
            "application/openmetrics-text;"
        } else {
            "text/plain;"
        };
        assert!(
            content_type.starts_with(expected_type),
            "{accept}: {content_type}"
        );
        assert_eq!(
            response.text().ends_with("# EOF\n"),
            is_open_metrics,
            "{accept}"
        );
    }
}

#[test]
fn promtool_accepts_the_default_format() {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    let nginx = build_full_config(&redis, &backend).start();
    send_requests(&nginx, "/api?key=a", 4);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, nginx.get("/metrics").body).unwrap();
    let output = std::process::Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(file.reopen().unwrap())
        .output()
        .expect("promtool is installed");
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn escapes_zone_name_in_label() {
    let nginx = build_site_config(
        r#"origin_limit_zone all 'zone=a"} 1\n\\b:64k' rate=1r/s;"#,
        "",
    )
    .start();
    assert_metrics(&nginx, &[(r#"keys{zone="a\"} 1\n\\b"}"#, 0)]);
    assert_eq!(nginx.send(&Request::post("/metrics", "")).status, 405);
}

#[test]
fn docs_list_every_metric_and_a_working_log_format() {
    let manual = fs::read_to_string(project_root().join("docs/monitoring.md")).unwrap();
    let format = &manual[manual.find("log_format limits").unwrap()..];
    let format = &format[..=format.find(';').unwrap()];
    let nginx = build_site_config(
        &format!("{format} origin_limit_zone all zone=api:64k quota=1r/h tier=origin;"),
        "location / { origin_limit zone=api; access_log logs/limits limits; empty_gif; }",
    )
    .start();
    send_requests(&nginx, "/", 2);
    wait_until("the log", || {
        nginx
            .read_file("logs/limits")
            .contains("limit=REJECTED tier=origin zone=api")
    });

    let text = nginx.get("/metrics").text();
    let types = text
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE origin_limiter_")?.split_once(' '));
    let names: Vec<_> = types.map(|(name, _)| format!("`{name}`")).collect();
    assert!(names.len() >= 20);
    names
        .iter()
        .for_each(|name| assert!(manual.contains(name), "{name}"));
}
