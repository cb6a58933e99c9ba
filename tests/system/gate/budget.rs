//! Which requests consume the gate's budget, and the response to a rejected fetch.

use testbed::{Backend, Certificates, Config, Port, Request, run_concurrently, wait_until};

use super::{
    build_gate_config, get_outcome, get_received_targets, send_held_request, wait_for_access_log,
};

#[test]
fn charges_nothing_for_cache_hits_and_once_for_collapsed_misses() {
    let (backend, latch) = Backend::start_blocking();
    let cache_lock_directives = "proxy_cache_lock_timeout 1m; proxy_cache_lock_age 1m;";
    let nginx = build_gate_config(
        backend.addr(),
        "origin_limit zone=quota_2;",
        cache_lock_directives,
    )
    .start();
    let cache_miss_request = Request::get("/cached/hold");
    let mut clients = vec![send_held_request(&nginx, &backend, &cache_miss_request)];
    for _ in 1..50 {
        let mut client = nginx.connect();
        client.write(&cache_miss_request);
        clients.push(client);
    }
    latch.open();
    assert!(clients.iter_mut().all(|client| client.read().status == 200));

    assert_eq!(get_outcome(&nginx.get("/cached/second")), (200, "passed"));
    assert_eq!(get_outcome(&nginx.get("/cached/third")), (503, "exhausted"));
    assert_eq!(get_outcome(&nginx.get("/cached/second")), (200, "absent"));
    assert_eq!(
        get_received_targets(&backend),
        ["/cached/hold", "/cached/second"]
    );
}

#[test]
fn enforces_exact_budget_across_workers() {
    let backend = Backend::start_ok();
    let nginx = build_gate_config(backend.addr(), "origin_limit zone=quota_10;", "").start();
    let statuses = run_concurrently(20, |_| nginx.collect_statuses(&Request::get("/"), 5)).concat();
    assert_eq!(statuses.iter().filter(|status| **status == 503).count(), 90);
    assert_eq!(backend.request_count(), 10);
}

#[test]
fn rejects_with_retry_after_and_without_upstream_address() {
    let backend = Backend::start_ok();
    let nginx = build_gate_config(backend.addr(), "origin_limit zone=quota_1;", "").start();
    let admitted_response = nginx.get("/first");
    assert_eq!(admitted_response.header("X-RateLimit-Tier"), None);
    let line = wait_for_access_log(&nginx, "/first");
    assert!(
        line.starts_with("200 PASSED upstream quota_1 [200]"),
        "{line}"
    );

    let rejection = nginx.get("/second");
    let retry_after = rejection.parse_integer_header("Retry-After");
    assert!((3500..=3600).contains(&retry_after), "{retry_after}");
    assert_eq!(rejection.header("X-RateLimit-Tier"), Some("upstream"));
    assert_eq!(rejection.header("X-RateLimit-Limit"), None);
    assert_eq!(rejection.json()["retry_after"], retry_after);
    assert_eq!(
        wait_for_access_log(&nginx, "/second"),
        "503 REJECTED upstream quota_1 [-] [-]"
    );
    // fail2ban matches "limiting requests", so a rejection by the gate must not log that text.
    assert_eq!(nginx.find_log_lines("limiting requests"), [""; 0]);
    assert!(
        nginx
            .wait_for_log("limiting fetches by zone \"quota_1\"")
            .contains("[error]")
    );
}

#[test]
fn does_not_cache_rejection_or_count_it_as_server_failure() {
    let (backend, latch) = Backend::start_blocking();
    let gate = "origin_limit zone=slot; server @ORIGIN@ max_fails=1 fail_timeout=1h;";
    let cache_lock_directives = "proxy_cache_lock_timeout 1m; proxy_cache_lock_age 1m;";
    let nginx = build_gate_config(
        backend.addr(),
        &gate.replace("@ORIGIN@", &backend.addr().to_string()),
        cache_lock_directives,
    )
    .start();
    let mut slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
    assert_eq!(
        nginx.collect_statuses(&Request::get("/cached"), 20),
        [503; 20]
    );
    latch.open();
    slot_holder.read();
    wait_until("the slot", || nginx.get("/cached").status == 200);
    assert_eq!(nginx.find_log_lines("temporarily disabled"), [""; 0]);
}

#[test]
fn includes_edge_charge_but_not_refunded_origin_charge_in_retry_after() {
    let backend = Backend::start_ok();
    for (zone, expected_retry_after) in [("daily", 86_000..=86_400), ("plan", 3_500..=3_600)] {
        let limit = format!("origin_limit zone={zone};");
        let nginx = build_gate_config(backend.addr(), "origin_limit zone=quota_1;", &limit)
            .set(
                "HTTP",
                "origin_limit_zone $http_x_user zone=daily:64k quota=1r/d;",
            )
            .start();
        nginx.get("/");
        let rejection = nginx.send(&Request::get("/").header("X-User", "a"));
        assert_eq!(rejection.header("X-RateLimit-Tier"), Some("upstream"));
        assert!(
            expected_retry_after.contains(&rejection.parse_integer_header("Retry-After")),
            "{rejection:?}"
        );
    }
}

#[test]
fn charges_multiple_zones_atomically() {
    let (backend, latch) = Backend::start_blocking();
    let gate = "origin_limit zone=quota_2; origin_limit zone=slot;";
    let nginx = build_gate_config(backend.addr(), gate, "").start();
    let mut slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
    assert_eq!(nginx.collect_statuses(&Request::get("/"), 5), [503; 5]);
    latch.open();
    slot_holder.read();
    wait_until("the second permit", || nginx.get("/").status == 200);
    assert_eq!(nginx.get("/").status, 503);
}

#[test]
fn delays_burst_without_nodelay() {
    let backend = Backend::start_ok();
    let nginx = build_gate_config(backend.addr(), "origin_limit zone=paced burst=10;", "").start();
    let start = std::time::Instant::now();
    let responses = run_concurrently(10, |_| nginx.get("/"));
    assert!(start.elapsed().as_millis() >= 440);
    assert!(responses.iter().all(|response| response.status == 200));
    assert!(
        responses
            .iter()
            .any(|response| get_outcome(response).1 == "delayed")
    );
}

#[test]
fn applies_status_log_level_bypass_and_dry_run_of_upstream_block() {
    let backend = Backend::start_ok();
    let gate = "origin_limit zone=quota_1; origin_limit_status 429; origin_limit_log_level warn;
                origin_limit_bypass $http_x_monitor; origin_limit_dry_run @DRY@;";
    let mut nginx = build_gate_config(backend.addr(), gate, "")
        .set("DRY", "off")
        .start();
    let bypass_request = Request::get("/").header("X-Monitor", "1");
    assert_eq!(nginx.collect_statuses(&bypass_request, 3), [200; 3]);
    assert_eq!(nginx.collect_statuses(&Request::get("/"), 2), [200, 429]);
    assert!(nginx.wait_for_log("limiting fetches").contains("[warn]"));

    nginx.set("DRY", "on").reload();
    assert_eq!(get_outcome(&nginx.get("/dry")), (200, "absent"));
    assert!(
        wait_for_access_log(&nginx, "/dry").starts_with("200 REJECTED_DRY_RUN upstream quota_1")
    );
    nginx.wait_for_log("limiting fetches, dry run, by zone \"quota_1\"");
}

#[test]
fn keeps_retry_after_on_error_page_from_another_upstream() {
    let (backend, backup_backend) = (Backend::start_ok(), Backend::start_ok());
    let error_page_locations = format!(
        "error_page 503 @backup; location @backup {{ proxy_pass http://{}; }}
         location /again {{ error_page 503 /; proxy_pass http://origin; }}
         location /no_headers {{ origin_limit_headers off; proxy_pass http://origin; }}",
        backup_backend.addr()
    );
    let nginx = build_gate_config(
        backend.addr(),
        "origin_limit zone=quota_1;",
        &error_page_locations,
    )
    .start();
    assert_eq!(get_outcome(&nginx.get("/no_headers")), (200, "absent"));
    let error_response = nginx.get("/");
    assert_eq!(
        (error_response.status, error_response.text().as_str()),
        (503, "ok")
    );
    assert!(error_response.parse_integer_header("Retry-After") > 3000);
    // The gate also applies to the fetch of an `error_page`.
    assert!(nginx.get("/again").parse_integer_header("Retry-After") > 3000);
    assert_eq!(backend.request_count(), 1);
}

#[test]
fn limits_subrequests_and_upstreams_named_by_variable() {
    let backend = Backend::start_ok();
    let locations = "location /variable { set $name origin; proxy_pass http://$name; }
                     location /page { ssi on; }";
    let ssi_include = r#"<!--# include virtual="/part" wait="yes" -->"#;
    let nginx = build_gate_config(backend.addr(), "origin_limit zone=quota_2;", locations)
        .file("html/page.html", [ssi_include; 3].join("|"))
        .start();
    assert_eq!(get_outcome(&nginx.get("/variable")), (200, "passed"));
    let page = nginx.get("/page.html");
    assert_eq!((page.status, page.header("Retry-After")), (200, None));
    assert!(page.text().starts_with("ok|"), "{}", page.text());
    assert_eq!(nginx.get("/variable").status, 503);
    assert_eq!(backend.request_count(), 2);
}

#[test]
fn supports_every_balancer_in_either_directive_order() {
    let backend = Backend::start_ok();
    let balancers = [
        "least_conn;",
        "ip_hash;",
        "hash $uri consistent;",
        "zone shared 64k; random two;",
    ];
    let (mut upstream_blocks, mut locations) = (String::new(), String::new());
    for (index, balancer) in balancers.iter().cycle().take(8).enumerate() {
        let balancer = balancer.replace("shared", &format!("shared{index}")) + " keepalive 2;";
        let gate = format!("origin_limit zone=z{index}; origin_limit_queue 5;");
        let directives = if index < 4 {
            balancer + &gate
        } else {
            gate + &balancer
        };
        upstream_blocks += &format!(
            "origin_limit_zone all zone=z{index}:64k quota=1 window=200ms;
             upstream u{index} {{ {directives} server @ORIGIN@; server @ORIGIN@; }}"
        );
        locations += &format!("location /{index} {{ proxy_pass http://u{index}; }}");
    }
    let nginx = Config::new(format!(
        "{upstream_blocks} server {{ listen @ADDR@; {locations} }}"
    ))
    .set("ORIGIN", backend.addr())
    .start();
    run_concurrently(8, |index| {
        let mut client = nginx.connect();
        wait_until("a fetch to be delayed", || {
            let response = client.send(&Request::get(format!("/{index}")));
            assert_eq!(response.status, 200);
            get_outcome(&response).1 == "delayed"
        });
    });
}

#[testbed::requires(lua)]
#[test]
fn calls_lua_balancer_once_for_queued_fetch() {
    let (backend, latch) = Backend::start_blocking();
    let gate = format!(
        "{} balancer_by_lua_block {{
             ngx.log(ngx.WARN, 'balancing ', ngx.var.uri)
             assert(require('ngx.balancer').set_current_peer('127.0.0.1', {}))
         }}",
        super::SINGLE_SLOT_GATE,
        backend.addr().port()
    );
    let nginx = build_gate_config("unix:unused", &gate, "").start();
    let _slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
    let mut waiter = super::enqueue_request(&nginx, &Request::get("/waiter"));
    latch.open();
    assert_eq!(get_outcome(&waiter.read()), (200, "delayed"));
    assert_eq!(nginx.find_log_lines("balancing /waiter").len(), 1);
}

#[test]
fn refunds_fetch_after_connect_failure() {
    let (closed_port, backend) = (Port::reserve(), Backend::start_ok());
    let gate = "origin_limit zone=quota_1; origin_limit zone=hourly; origin_limit zone=slot;";
    let mut nginx = build_gate_config(closed_port.addr(), gate, "").start();
    assert_eq!(nginx.collect_statuses(&Request::get("/"), 3), [502; 3]);
    nginx
        .set("ORIGIN", format!("{} down", backend.addr()))
        .reload();
    assert_eq!(nginx.collect_statuses(&Request::get("/"), 3), [502; 3]);
    nginx.set("ORIGIN", backend.addr()).reload();
    assert_eq!(nginx.collect_statuses(&Request::get("/"), 2), [200, 503]);
}

#[test]
fn refunds_fetch_after_tls_verification_failure() {
    let certificates = Certificates::generate();
    let origin = Config::new(format!(
        "server {{ listen @ADDR@ ssl; ssl_certificate {}; ssl_certificate_key {}; return 200; }}",
        certificates.cert.display(),
        certificates.key.display()
    ));
    let origin = origin.without_module().start();
    let location = format!(
        "location /tls {{
             proxy_pass https://origin; proxy_ssl_name $arg_name;
             proxy_ssl_verify on; proxy_ssl_trusted_certificate {};
         }}",
        certificates.ca.display()
    );
    let nginx = build_gate_config(origin.addr(), "origin_limit zone=quota_1;", &location).start();
    assert_eq!(
        nginx.collect_statuses(&Request::get("/tls?name=other"), 3),
        [502; 3]
    );
    assert_eq!(
        nginx.collect_statuses(&Request::get("/tls?name=localhost"), 2),
        [200, 503]
    );
}
