//! `derive` on traffic that could skew its estimate: invalid keys, floods and slow responses.

use serde_json::json;

use super::*;

/// 1 March 2026, in seconds since 1970.
const START_UNIX_SECONDS: u64 = 1_772_323_200;

fn format_log_line(address: &str, key: &str, status: u16) -> String {
    format!(
        "{address} - {SECRET}{key} [01/Mar/2026:00:00:00 +0000] \"GET / HTTP/1.1\" {status} 2 \"-\" \"curl\"\n"
    )
}

/// Fifty addresses, each with one key and one request.
fn build_customer_log() -> String {
    (0..50)
        .map(|index| {
            format_log_line(
                &format!("198.51.100.{index}"),
                &format!("customer{index}"),
                200,
            )
        })
        .collect()
}

fn run_derive(options: &[&str], log: &str) -> CommandOutput {
    let arguments = [&["derive", "-", "--limit", "100r/m"], options].concat();
    run_command(&arguments, log.as_bytes())
}

fn has_warning(report: &Value, substring: &str) -> bool {
    report["warnings"].to_string().contains(substring)
}

#[test]
fn never_accepted_keys_do_not_raise_the_edge_limit() {
    for status in [429, 503, 401, 403, 400, 404, 444, 499, 502, 301, 302] {
        let invalid_key_lines = (0..2_500)
            .map(|index| format_log_line("203.0.113.66", &format!("guess{index}"), status));
        let report = run_derive(
            &["--json"],
            &(build_customer_log() + &invalid_key_lines.collect::<String>()),
        )
        .json();
        let expected_edge = json!({"limit": "200r/m", "refused": 2_300, "compliant_refused": 0});
        for (name, value) in expected_edge.as_object().unwrap() {
            assert_eq!(&report["edges"][0][name], value, "{status}");
        }
        let counts = ["keys", "requests_without_key"].map(|name| &report[name]);
        assert_eq!(counts, [50, 2_500], "{status}");
    }
}

#[test]
fn key_accepted_once_is_counted_at_every_address() {
    let refused = format_log_line("192.0.2.1", "a", 429) + &format_log_line("192.0.2.1", "b", 404);
    let accepted = format_log_line("192.0.2.2", "a", 204) + &format_log_line("192.0.2.3", "b", 304);
    for log in [[&*refused, &accepted], [&*accepted, &refused]] {
        let report = run_derive(&["--json"], &log.concat()).json();
        let expected_row = json!({"address": "192.0.2.1", "keys": 2, "requests": 2});
        assert_eq!(report["busiest_addresses"][0], expected_row);
        assert_eq!(report["compliant_requests"], 4);
    }
}

#[test]
fn redirect_only_log_requires_the_accept_option() {
    let log = format_log_line("192.0.2.1", "a", 302);
    run_derive(&[], &log).assert_fatal_error("--accept");
    assert_eq!(
        run_derive(&["--json", "--accept", "302"], &log).json()["keys"],
        1
    );
}

#[test]
fn warns_when_the_log_has_no_status_field() {
    let log = format!(
        r#"{{"msec":{START_UNIX_SECONDS},"remote_addr":"::1","remote_user":"a","code":200}}"#
    );
    assert!(has_warning(
        &run_derive(&["--json"], &log).json(),
        "--status"
    ));
    let report_with_status = run_derive(&["--json", "--status", "code"], &log).json();
    assert!(!has_warning(&report_with_status, "--status"));
}

#[test]
fn lists_addresses_by_requests_and_by_refusals() {
    let shared_address_log: String = (0..24)
        .map(|index| {
            format_log_line(
                &format!("192.0.2.{}", index / 2),
                &format!("office{index}"),
                200,
            )
        })
        .collect();
    let log = build_customer_log()
        + &shared_address_log
        + &format_log_line("203.0.113.1", "flood", 200).repeat(5_000)
        + &format_log_line("203.0.113.2", "guess", 429).repeat(30)
        + &format_log_line("203.0.113.2", "guess", 503).repeat(5);
    let report = run_derive(&["--json"], &log).json();
    let build_row = |address, keys, requests, refused| json!({"address": address, "keys": keys, "requests": requests, "refused": refused});
    assert_eq!(
        report["most_requests"][0],
        build_row("203.0.113.1", 1, 5_000, 0)
    );
    assert_eq!(
        report["most_refused"],
        json!([build_row("203.0.113.2", 0, 35, 35)])
    );
    assert_eq!(
        report["edges"][0]["most_refused"],
        json!([build_row("203.0.113.1", 1, 5_000, 4_600)])
    );

    let text = run_derive(&[], &log).stdout;
    for (heading, address) in [
        ("Most requests", "203.0.113.1 "),
        ("Most refused in the log", "203.0.113.2 "),
        ("Most refused by this edge", "203.0.113.1 "),
    ] {
        let mut table = text.lines().skip_while(|line| !line.contains(heading));
        assert!(table.nth(1).unwrap().contains(address), "{text}");
    }
}

/// Yields (end time, duration) in milliseconds for one request per `interval_ms` over ten minutes.
fn generate_request_times(interval_ms: u64) -> impl Iterator<Item = (u64, u64)> {
    let mut random = fastrand::Rng::with_seed(3);
    (0..600_000 / interval_ms).map(move |index| {
        let duration = random.u64(..40_000);
        (index * interval_ms + duration, duration)
    })
}

fn format_seconds(millis: u64) -> String {
    format!("{}.{:03}", millis / 1000, millis % 1000)
}

#[test]
fn counts_a_request_at_its_start_time() {
    const FORMAT: &str = "$msec $remote_addr $remote_user $status $request_time";
    let format_msec = |end_ms| format_seconds(START_UNIX_SECONDS * 1000 + end_ms);
    let format_combined = |end_ms: u64, suffix: String| {
        let time = format!("00:{:02}:{:02} ", end_ms / 60_000, end_ms / 1000 % 60);
        let line = format_log_line("::1", "a", 200).replace("00:00:00 ", &time);
        format!("{} {suffix}", line.trim_end())
    };
    let format_json = |end_ms, name, duration| {
        format!(
            r#"{{"msec":{},"remote_addr":"::1","remote_user":"a","{name}":"{duration}"}}"#,
            format_msec(end_ms)
        )
    };
    type LineFormatter<'a> = &'a dyn Fn(u64, String) -> String;
    let formats: [(&[&str], LineFormatter); 4] = [
        (&["--format", FORMAT], &|end_ms, duration| {
            format!("{} ::1 a 200 {duration}", format_msec(end_ms))
        }),
        (&[], &|end_ms, duration| {
            format_json(end_ms, "request_time", duration)
        }),
        (&["--duration", "took"], &|end_ms, duration| {
            format_json(end_ms, "took", duration)
        }),
        (&[], &|end_ms, duration| {
            format_combined(end_ms, format!("\"a rt=9 b\" rt={duration} urt=0.001"))
        }),
    ];
    for (options, format_line) in formats {
        // 600 ms is exactly 100r/m, and 500 ms is 20% over it.
        for (interval_ms, expected_keys_over_limit) in [(600, 0), (500, 1)] {
            let log: String = generate_request_times(interval_ms)
                .map(|(end_ms, duration)| format_line(end_ms, format_seconds(duration)) + "\n")
                .collect();
            let report = run_derive(&[&["--json"], options].concat(), &log).json();
            assert_eq!(
                report["keys_over_limit"],
                expected_keys_over_limit,
                "{}",
                &log[..150]
            );
            assert!(!has_warning(&report, "$request_time"));
        }
    }

    let log_without_durations: String = generate_request_times(600)
        .map(|(end_ms, _)| format_json(end_ms, "other", String::new()) + "\n")
        .collect();
    let report = run_derive(&["--json"], &log_without_durations).json();
    assert_eq!(report["keys_over_limit"], 1);
    assert!(has_warning(&report, "$request_time"));
}
