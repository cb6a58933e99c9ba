mod next_request;

use std::net::Ipv4Addr;

use testbed::process::is_running;
use testbed::wait_until;

use super::*;

#[track_caller]
fn get_usage(response: Response) -> [Value; 3] {
    assert_eq!(response.status, 200, "{}", response.text());
    ["limit", "used", "remaining"].map(|name| response.json()[name].clone())
}

#[test]
fn status_json_describes_zones_queues_and_redis() {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    let nginx = build_full_config(&redis, &backend).start();
    send_requests(&nginx, "/api?key=a", 4);
    let mut status = get_status(&nginx);
    assert!(status["zones"][0]["capacity"].take().as_u64() >= Some(12_000));
    let tier = json!({"tier": "origin", "allowed": 3, "delayed": 0, "rejected": 1, "stale": 0, "dry_run_rejected": 0, "banned": 0, "fallback": 0});
    let zone = json!({
        "name": "api", "key": "$arg_key", "kind": "quota", "limit": 3, "period_ms": 3_600_000,
        "has_plans": false, "adaptive_ratio": null, "in_flight": null, "redis": "main",
        "keys": 1, "capacity": null, "live_evictions": 0, "invalid_values": 0, "empty_keys": 0, "needs_realip": false,
        "retained_keys": null, "lost_rows": 0, "bytes": null, "period": null, "bans": 0, "overrides": 0, "automatic_bans": 0, "tiers": [tier],
    });
    assert_eq!(status["zones"][0], zone);
    assert_eq!(status["zones"][2]["adaptive_ratio"], 0.8);
    assert_eq!(status["queues"][0]["upstream"], "backend");
    assert_eq!(status["redis"][0]["up"], true);
}

#[test]
fn lookup_does_not_charge_and_reset_clears_one_key() {
    let nginx = build_one_zone_config("").workers(2).start();
    send_requests(&nginx, "/?key=s3cret", 3);
    send_requests(&nginx, "/?key=other", 1);
    assert_eq!(
        get_usage(call_api(&nginx, "lookup", "api", "fresh")),
        [3, 0, 3]
    );
    assert_eq!(get_status(&nginx)["zones"][0]["keys"], 2);
    let spent = call_api(&nginx, "lookup", "api", "s3cret");
    assert!((3_500_000..=3_600_000).contains(&spent.json()["reset_ms"].as_u64().unwrap()));
    assert_eq!(get_usage(spent), [3, 3, 0]);

    let reset = call_api(&nginx, "reset", "api", "s3cret").json();
    let fields = ["zone", "source", "reset", "cleared"].map(|name| &reset[name]);
    assert_eq!(json!(fields), json!(["api", "local", true, 3]));
    assert_eq!(
        send_requests(&nginx, "/?key=s3cret", 4),
        [200, 200, 200, 429]
    );
    assert_eq!(
        get_usage(call_api(&nginx, "lookup", "api", "other")),
        [3, 1, 2]
    );
    nginx.wait_for_log("reset a key of zone \"api\"");
    assert_eq!(
        nginx
            .find_log_lines("reset a key")
            .iter()
            .filter(|line| line.contains("s3cret"))
            .count(),
        0
    );
}

#[test]
fn lookup_parses_address_keys_and_applies_burst() {
    let nginx = build_site_config(
        "origin_limit_zone $origin_limit_addr  zone=grouped:1m rate=1r/h;
         origin_limit_zone $binary_remote_addr zone=binary:1m  rate=1r/h;
         origin_limit_zone $remote_addr        zone=text:1m    rate=1r/h;",
        "location / {
             set_real_ip_from 127.0.0.1;
             origin_limit zone=grouped burst=4 nodelay;
             origin_limit zone=binary burst=4 nodelay;
             origin_limit zone=text burst=4 nodelay;
             empty_gif;
         }",
    )
    .start();
    Connection::open_from(Ipv4Addr::new(127, 0, 0, 9), nginx.addr()).send(&Request::get("/"));
    nginx.collect_statuses(&Request::get("/").header("X-Real-IP", "2001:db8::7"), 2);
    for zone in ["grouped", "binary", "text"] {
        assert_eq!(
            get_usage(call_api(&nginx, "lookup", zone, "127.0.0.9")),
            [5, 1, 4],
            "{zone}"
        );
        assert_eq!(
            get_usage(call_api(&nginx, "lookup", zone, "2001:DB8:0::7")),
            [5, 2, 3],
            "{zone}"
        );
        assert_eq!(call_api(&nginx, "lookup", zone, "alice").status, 400);
    }
    assert_eq!(
        get_usage(call_api(&nginx, "lookup", "grouped", "2001:db8::ffff")),
        [5, 2, 3]
    );
}

#[test]
fn lookup_reports_usage_under_any_plan() {
    let redis = Redis::start();
    for sharing in ["", "redis=main"] {
        let nginx = build_site_config(
            &format!(
                "origin_limit_redis main {} timeout=5s;
                 origin_limit_zone $arg_key zone=api:1m quota=$arg_plan default=2 window=1h {sharing};",
                redis.url()
            ),
            "location / { origin_limit zone=api; empty_gif; }",
        )
        .start();
        send_requests(&nginx, "/?key=a&plan=10", 5);
        assert_eq!(
            get_usage(call_api(&nginx, "lookup", "api", "a")),
            [2, 5, 0],
            "{sharing}"
        );
        let body = json!({"action": "lookup", "zone": "api", "key_hex": "61", "quota": 10});
        assert_eq!(
            get_usage(nginx.send(&build_json_post("/status", body))),
            [10, 5, 5],
            "{sharing}"
        );
        assert_eq!(
            send_requests(&nginx, "/?key=a&plan=10", 6),
            [200, 200, 200, 200, 200, 429]
        );
    }
}

#[test]
fn lookup_and_reset_in_redis_apply_to_the_fleet() {
    let (mut redis, backend) = (Redis::start(), Backend::start_ok());
    let [busy, idle] = [(); 2].map(|()| build_full_config(&redis, &backend).start());
    assert_eq!(send_requests(&busy, "/api?key=a", 4), [200, 200, 200, 429]);
    let lookup = call_api(&idle, "lookup", "api", "a");
    assert_eq!(lookup.json()["source"], "redis");
    assert_eq!(get_usage(lookup), [3, 3, 0]);

    assert_eq!(
        call_api(&idle, "reset", "api", "a").json()["source"],
        "redis"
    );
    wait_until("the other node to forget its refusal", || {
        call_api(&busy, "reset", "shield", "127.0.0.1");
        busy.get("/api?key=a").status == 200
    });
    assert_eq!(get_usage(call_api(&idle, "lookup", "api", "a")), [3, 1, 2]);

    redis.kill();
    wait_until("the outage", || {
        get_status(&idle)["redis"][0]["up"] == false
    });
    assert_eq!(
        call_api(&idle, "lookup", "api", "a").json()["source"],
        "fallback"
    );
    let reset = call_api(&idle, "reset", "api", "a");
    assert_eq!(
        (reset.status, &reset.json()["pending"]),
        (202, &json!(true))
    );
}

#[test]
fn pending_redis_lookup_does_not_block_and_survives_abort_and_reload() {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    let nginx = build_full_config(&redis, &backend).start();
    send_requests(&nginx, "/api?key=a", 1);
    redis.suspend();
    let [mut pending, mut aborted] = [(); 2].map(|()| nginx.connect());
    for client in [&mut pending, &mut aborted] {
        client.write(&build_json_post(
            "/status",
            json!({"action": "lookup", "zone": "api", "key": "a"}),
        ));
    }
    assert_eq!(nginx.get("/metrics").status, 200);
    aborted.abort();
    let old_worker = nginx.worker_pids()[0];
    nginx.reload();
    redis.resume();
    assert_eq!(get_usage(pending.read())[1], 1);
    // An unfinalized request would keep the old worker alive, or make it log an open socket.
    wait_until("the old worker to exit", || !is_running(old_worker));
}

#[test]
fn invalid_call_returns_an_error_without_the_key() {
    let nginx = build_site_config(
        "origin_limit_zone $arg_key zone=api:1m quota=3r/h; origin_limit_zone all zone=slots:64k concurrency=1;",
        "",
    )
    .start();
    let build_query =
        |action: &str, zone: &str| json!({"action": action, "zone": zone, "key": "s3cret"});
    for (request, status, reason) in [
        (
            build_json_post("/status", build_query("lookup", "s3cret")),
            404,
            "no such zone",
        ),
        (
            build_json_post("/status", build_query("reset", "slots")),
            409,
            "slots",
        ),
        (
            build_json_post("/status", build_query("s3cret", "api")),
            400,
            "lookup, reset",
        ),
        (build_json_post("/status", "s3cret"), 400, "send an object"),
        (build_json_post("/status", ""), 400, "send an object"),
        (
            build_json_post(
                "/status",
                json!({"action": "lookup", "zone": "api", "key": "s3cret", "quota": 1}),
            ),
            400,
            "plans",
        ),
        (Request::new("DELETE", "/status"), 405, "method"),
    ] {
        let response = send_to_api(&nginx, &request);
        let error = response.json()["error"].to_string();
        assert!(
            response.status == status && error.contains(reason) && !error.contains("s3cret"),
            "{response:?}: {error}"
        );
    }
    let read_only = |action| nginx.send(&build_json_post("/status", build_query(action, "api")));
    let refusal = read_only("reset");
    assert_eq!(refusal.status, 403);
    assert!(refusal.text().contains("write=on") && !refusal.text().contains("s3cret"));
    assert_eq!(read_only("lookup").status, 200);
}

#[test]
fn make_run_example_serves_page_and_metrics() {
    let backend = Backend::start_ok();
    let nginx = Config::from_example("api.conf", backend.addr()).start();
    let get = |path| {
        Connection::open(nginx.addr2())
            .send(&Request::get(path))
            .text()
    };
    assert!(get("/status").contains("<title>origin_limit</title>"));
    assert!(get("/metrics").contains(r#"origin_limiter_limit{zone="shield"} 4000"#));
}

#[test]
fn invalid_directives_fail_the_configuration_test() {
    for (location, message) in [
        (
            "origin_limit_api write=yes;",
            "invalid value \"write=yes\": use one of on, off",
        ),
        (
            "origin_limit_api public=on;",
            "unknown parameter \"public=on\"",
        ),
        (
            "origin_limit_api; origin_limit_metrics;",
            "a location of its own",
        ),
    ] {
        let check = build_site_config("", &format!("location / {{ {location} }}")).check();
        assert!(
            !check.ok && check.output.contains(message),
            "{}",
            check.output
        );
    }
}
