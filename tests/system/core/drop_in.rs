//! Differential tests: `limit_req` and `origin_limit` get the same configuration, requests and
//! frozen clock.

use std::time::Instant;

use testbed::{http2, wait_until};

use super::*;

struct InstancePair {
    clock: FakeClock,
    reference: Nginx,
    candidate: Nginx,
}

impl InstancePair {
    fn start(http: &str, server: &str) -> Self {
        let clock = FakeClock::create_frozen();
        let http = format!(
            "{http} log_format s '$request_uri $status $limit_req_status'; access_log logs/access.log s;"
        );
        let start_instance = |name, status| {
            build_server_config(
                &(http.replace("limit_req", name) + status),
                &server.replace("limit_req", name),
            )
            .file(
                "html/page",
                "<!--# include virtual='/part' --><!--# include virtual='/part' -->",
            )
            .clock(&clock)
            .start()
        };
        let (reference, candidate) = (
            start_instance("limit_req", ""),
            start_instance("origin_limit", "origin_limit_status 503;"),
        );
        Self {
            clock,
            reference,
            candidate,
        }
    }

    /// Runs `action` on both instances, asserts that the results are equal, and returns the result.
    #[track_caller]
    fn assert_same_result<T: PartialEq + std::fmt::Debug>(
        &self,
        action: impl Fn(&Nginx) -> T,
    ) -> T {
        let expected = action(&self.reference);
        assert_eq!(action(&self.candidate), expected);
        expected
    }

    /// Asserts that the access logs and the error logs are equal, and returns the error log
    /// messages.
    #[track_caller]
    fn assert_same_logs(&self, request_count: usize) -> Vec<String> {
        let read_logs = |nginx| {
            (
                wait_for_access_log(nginx, request_count),
                get_limiter_messages(nginx),
            )
        };
        let (reference, candidate) = (read_logs(&self.reference), read_logs(&self.candidate));
        for (expected_lines, actual_lines) in
            [(&reference.0, &candidate.0), (&reference.1, &candidate.1)]
        {
            expected_lines
                .iter()
                .zip(actual_lines)
                .for_each(|(expected, actual)| assert_eq!(actual, expected));
            assert_eq!(actual_lines.len(), expected_lines.len());
        }
        candidate.1
    }

    fn send_random_traffic(&self, request_count: usize) {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..request_count {
            let [a, b] = [(); 2].map(|()| ["", "x", "x", "x", "y"][random.usize(..5)]);
            self.assert_same_result(|nginx| nginx.get(&format!("/?a={a}&b={b}")).status);
            let max_step = [1, 1, 1, 20, 20, 20, 100, 400][random.usize(..8)];
            // The step is even, because `limit_req` truncates the amount that a low rate drains in
            // an odd number of milliseconds.
            self.clock.advance(from_millis(2 * random.u64(..max_step)));
        }
    }
}

/// Returns the limiter's error log lines without PID, connection number and port.
fn get_limiter_messages(nginx: &Nginx) -> Vec<String> {
    let normalize_line = |line: &String| {
        let (time_and_level, rest) = line.split_once("] ")?;
        let message = rest.splitn(3, ' ').nth(2)?.split(", host:").next()?;
        Some(format!("{time_and_level}] {message}"))
    };
    nginx
        .find_log_lines("by zone")
        .iter()
        .filter_map(normalize_line)
        .collect()
}

const ZONES: &str =
    "limit_req_zone $arg_a zone=a:1m rate=7r/s; limit_req_zone $arg_b zone=b:1m rate=150r/m;";

#[test]
fn matches_limit_req_rejections() {
    for limits in [
        "limit_req zone=a;",
        "limit_req zone=b burst=3 nodelay; limit_req_log_level warn;",
        "limit_req zone=a burst=2 nodelay; limit_req zone=b burst=5 nodelay;",
        "limit_req zone=b burst=1 nodelay; limit_req zone=a; limit_req_log_level info;",
    ] {
        let pair = InstancePair::start(ZONES, &format!("location / {{ {limits} empty_gif; }}"));
        pair.send_random_traffic(250);
        assert!(pair.assert_same_logs(250).len() > 20, "{limits}");
    }
}

#[test]
fn matches_limit_req_delay_decisions() {
    // A dry run logs the excess of each delay without blocking on the frozen clock.
    for limits in [
        "limit_req zone=a burst=4;",
        "limit_req zone=b burst=6 delay=2; limit_req_log_level notice;",
        "limit_req zone=a burst=5 delay=1; limit_req zone=b burst=3;",
        "limit_req zone=b burst=8 nodelay; limit_req zone=a burst=3;",
    ] {
        let pair = InstancePair::start(
            ZONES,
            &format!("limit_req_dry_run on; location / {{ {limits} empty_gif; }}"),
        );
        pair.send_random_traffic(250);
        let log = pair.assert_same_logs(250).concat();
        assert!(
            log.contains("delaying request, dry run") && log.contains("limiting requests, dry run"),
            "{limits}"
        );
    }
}

#[test]
fn matches_limit_req_delay_duration_to_the_millisecond() {
    let pair = InstancePair::start(
        &format!("{ZONES} log_format t $msec; access_log logs/times.log t;"),
        "location / { limit_req zone=a burst=3 delay=1; empty_gif; } location /tick { access_log off; return 204; }",
    );
    let mut delayed_connections = Vec::new();
    for nginx in [&pair.reference, &pair.candidate] {
        assert_eq!(collect_statuses(nginx, "/?a=x", 2), [200; 2]);
        for delayed_count in 1..=2 {
            let mut connection = nginx.connect();
            connection.write(&Request::get("/?a=x"));
            delayed_connections.push(connection);
            wait_until("the delay", || {
                nginx.find_log_lines("delaying").len() == delayed_count
            });
        }
    }
    assert_eq!(
        pair.assert_same_result(|nginx| nginx.get("/?a=x").status),
        503
    );
    for step_ms in [140, 1, 1, 1, 140, 1, 1, 1] {
        pair.clock.advance(from_millis(step_ms));
        // The first request triggers nginx's timers, and the second completes only after they have
        // run.
        pair.assert_same_result(|nginx| collect_statuses(nginx, "/tick", 2));
    }
    assert!(
        delayed_connections
            .iter_mut()
            .all(|connection| connection.read().status == 200)
    );
    pair.assert_same_logs(5);
    pair.assert_same_result(|nginx| nginx.read_file("logs/times.log"));
}

#[test]
fn delays_requests_on_real_clock() {
    for tier in ["edge", "origin"] {
        let nginx = build_server_config(
            &format!("origin_limit_zone all zone=z:1m rate=10r/s tier={tier};"),
            "location / { origin_limit zone=z burst=9; empty_gif; }",
        )
        .start();
        let start_time = Instant::now();
        assert_eq!(
            http2::collect_statuses(nginx.addr2(), &Request::get("/"), 4),
            [200; 4]
        );
        assert_eq!(count_admitted(&nginx, "/", 2), 2);
        assert!(
            start_time.elapsed() > from_millis(480),
            "{tier}: {:?}",
            start_time.elapsed()
        );
    }
}

#[test]
fn logs_499_for_disconnect_during_delay() {
    let pair = InstancePair::start(ZONES, "location / { limit_req zone=a burst=3; empty_gif; }");
    pair.assert_same_result(|nginx| {
        nginx.get("/?a=x");
        let mut client = nginx.connect();
        client.write(&Request::get("/?a=x"));
        nginx.wait_for_log("delaying");
    });
    assert_eq!(
        pair.assert_same_result(|nginx| wait_for_access_log(nginx, 2))[1],
        "/?a=x 499 DELAYED"
    );
}

#[test]
fn matches_limit_req_for_http2_streams() {
    let pair = InstancePair::start(
        ZONES,
        "location / { limit_req zone=a burst=4 nodelay; empty_gif; }",
    );
    let statuses = pair.assert_same_result(|nginx| {
        http2::collect_statuses(nginx.addr2(), &Request::get("/?a=x"), 8)
    });
    assert_eq!(statuses, [200, 200, 200, 200, 200, 503, 503, 503]);
    pair.assert_same_logs(8);
}

#[test]
fn matches_limit_req_for_subrequests() {
    let zones =
        "limit_req_zone all zone=outer:1m rate=1r/s; limit_req_zone all zone=inner:1m rate=1r/s;";
    for parent_limit in [
        "",
        "limit_req zone=outer burst=3 nodelay;",
        "limit_req zone=inner burst=1 nodelay;",
    ] {
        for subrequest in [
            "ssi on; ssi_types *;",
            "auth_request /part;",
            "mirror /part;",
        ] {
            let pair = InstancePair::start(
                zones,
                &format!(
                    "location /page {{ {parent_limit} {subrequest} }}
                     location /part {{ limit_req zone=inner burst=1 nodelay; empty_gif; }}"
                ),
            );
            for target in ["/page", "/page", "/page", "/part", "/page", "/page"] {
                pair.assert_same_result(|nginx| {
                    let response = nginx.get(target);
                    (response.status, response.text().matches("GIF89a").count())
                });
            }
            assert!(
                !pair.assert_same_logs(6).is_empty(),
                "{parent_limit} {subrequest}"
            );
        }
    }
}
