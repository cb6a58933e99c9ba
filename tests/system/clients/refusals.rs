//! The contents of refusals and quota headers.

use testbed::{Backend, http2, wait_until};

use super::*;

#[track_caller]
fn assert_exceeds_limit(response: &Response, status: u16, case: &str) {
    assert_eq!(
        (
            response.status,
            response.text().trim_end(),
            response.header(RETRY_AFTER)
        ),
        (status, r#"{"error":"exceeds_limit"}"#, None),
        "{case}"
    );
}

#[test]
fn cost_above_limit_has_no_retry_after() {
    let (nginx, _redis) = start_every_zone_kind("", "", "all");
    for zone in list_zone_names() {
        let with_cost = |cost| build_request(&zone, &[("X-Cost", cost)]);
        assert_exceeds_limit(&nginx.send(&with_cost("4")), 429, &zone);
        assert_exceeds_limit(&http2::send(nginx.addr2(), &with_cost("4")), 429, &zone);
        assert_eq!(nginx.send(&with_cost("3")).status, 200, "{zone}");

        // On an exhausted key, only the cost within the limit gets `Retry-After`, in either order.
        for _ in 0..2 {
            let spent = nginx.send(&with_cost("3"));
            assert_eq!(
                spent.json()["retry_after"],
                spent.parse_integer_header(RETRY_AFTER)
            );
            assert_exceeds_limit(&nginx.send(&with_cost("4")), 429, &zone);
        }
    }
}

#[test]
fn other_permanent_refusals_have_no_retry_after() {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    let nginx = build_site_config(
        &format!(
            "{}
             origin_limit_zone all zone=plan:64k   quota=$arg_plan default=1 window=1m tier=origin;
             origin_limit_zone all zone=shared:64k quota=$arg_plan default=1 window=1m tier=origin redis=main;
             origin_limit_zone all zone=daily:64k  quota=1r/d tier=origin;
             origin_limit_zone all zone=slots:64k  concurrency=2;
             origin_limit_zone all zone=budget:64k quota=2r/m;
             upstream gated {{ server @BACKEND@; origin_limit zone=budget cost=$arg_cost; origin_limit_queue 9; }}",
            format_redis_directive(&redis)
        ),
        "location /plan   { origin_limit zone=plan; empty_gif; }
         location /shared { origin_limit zone=shared; empty_gif; }
         location /both   { origin_limit zone=daily; origin_limit zone=plan; empty_gif; }
         location /slots  { origin_limit zone=slots cost=$arg_cost; empty_gif; }
         location /gate   { proxy_pass http://gated; }
         location /page   { origin_limit zone=plan; error_page 429 @sorry; empty_gif; }
         location @sorry  { return 429 'wait [$origin_limit_retry_after]'; }",
    )
    .set("BACKEND", backend.addr())
    .start();
    assert_eq!(nginx.get("/both").status, 200);
    for (target, status) in [
        ("/plan?plan=0", 429),
        ("/shared?plan=0", 429),
        ("/both?plan=0", 429),
        ("/slots?cost=3", 429),
        ("/gate?cost=3", 503),
    ] {
        assert_exceeds_limit(&nginx.get(target), status, target);
    }
    let page = nginx.get("/page?plan=0");
    assert_eq!(
        (page.text().as_str(), page.header(RETRY_AFTER)),
        ("wait []", None)
    );
}

#[test]
fn headers_describe_concurrency_zone_only_if_alone_or_refusing() {
    let redis = Redis::start();
    for (zone, limit) in [
        ("quota=60r/h", ""),
        ("quota=60r/h redis=main", ""),
        ("rate=1r/h", "burst=59 nodelay"),
    ] {
        let (backend, latch) = Backend::start_blocking();
        let nginx = build_site_config(
            &format!(
                "{}
                 origin_limit_zone all zone=api:64k {zone} tier=origin;
                 origin_limit_zone all zone=slots:64k concurrency=2 tier=origin;",
                format_redis_directive(&redis)
            ),
            &format!(
                "location / {{ origin_limit zone=slots; origin_limit zone=api {limit}; proxy_pass http://@BACKEND@; }}
                 location /alone {{ origin_limit zone=slots; empty_gif; }}"
            ),
        )
        .set("BACKEND", backend.addr())
        .start();
        let usage = |target| {
            let response = nginx.get(target);
            (
                response.status,
                response.parse_integer_header(LIMIT),
                response.parse_integer_header(REMAINING),
            )
        };
        for remaining in [59, 58, 57, 56] {
            assert_eq!(usage("/"), (200, 60, remaining), "{zone}");
        }
        assert_eq!(usage("/alone"), (200, 2, 1));

        let mut holders = [nginx.connect(), nginx.connect()];
        holders
            .iter_mut()
            .for_each(|holder| holder.write(&Request::get("/hold")));
        wait_until("both slots to be held", || backend.in_flight_count() == 2);
        assert_eq!(usage("/"), (429, 2, 0), "{zone}");
        latch.open();
    }
}

#[test]
fn draft_12_sends_available_quota_and_effective_window() {
    let clock = testbed::FakeClock::create_frozen();
    let nginx = build_site_config(
        "origin_limit_zone all zone=api:64k quota=2r/m tier=origin;
         origin_limit_zone all zone=API:64k quota=9r/m tier=origin;
         origin_limit_zone all zone=daily:64k quota=50r/d tier=origin;
         origin_limit_headers draft-12;",
        "origin_limit zone=API; origin_limit zone=api; origin_limit zone=daily;
         location / { empty_gif; }",
    )
    .clock(&clock)
    .start();
    nginx.get("/");
    clock.advance(std::time::Duration::from_secs(15));
    for status in [200, 429] {
        let response = nginx.get("/");
        assert_eq!(response.status, status);
        assert_eq!(
            response.header("RateLimit-Policy"),
            Some(r#""api";q=2;w=60, "daily";q=50;w=86400"#)
        );
        let field = response.header("RateLimit").unwrap();
        assert!(
            field.starts_with(r#""api";a=0;w=45, "daily";a=48;w="#),
            "{field}"
        );
    }
    let check = Config::new("origin_limit_headers draft-12 draft-10;").check();
    assert!(
        !check.ok && check.output.contains("keep one"),
        "{}",
        check.output
    );
}

#[test]
fn draft_10_lists_every_origin_zone_and_no_edge_zone() {
    let clock = testbed::FakeClock::create_frozen();
    let nginx = build_site_config(
        "origin_limit_zone all zone=second:64k quota=1r/s tier=origin;
         origin_limit_zone all zone=day:64k    quota=100r/d tier=origin;
         origin_limit_zone all zone=slots:64k  concurrency=5 tier=origin;
         origin_limit_zone all zone=shield:64k quota=9r/m;
         origin_limit_headers draft-10;",
        "location / {
             origin_limit zone=shield;
             origin_limit zone=second;
             origin_limit zone=day;
             origin_limit zone=slots;
             empty_gif;
         }",
    )
    .clock(&clock)
    .start();
    for (status, slots_left) in [(200, 4), (429, 5)] {
        let response = nginx.get("/");
        let items = |name| {
            let list = response.headers.get_all(name).join(",");
            let mut items = Vec::from_iter(list.split(',').map(|item| item.trim().to_owned()));
            items.sort();
            items
        };
        assert_eq!(response.status, status);
        assert_eq!(
            items("RateLimit-Policy"),
            [
                r#""day";q=100;w=86400"#,
                r#""second";q=1;w=1"#,
                r#""slots";q=5;qu="concurrent-requests""#
            ]
        );
        let left = items("RateLimit");
        assert_eq!(left[..2], [r#""day";r=99;t=86400"#, r#""second";r=0;t=1"#]);
        assert!(
            left[2].starts_with(&format!(r#""slots";r={slots_left}"#)),
            "{left:?}"
        );
    }
}
