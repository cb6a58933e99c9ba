//! `origin-limit explain`, and `derive` on the recommended log format.

use serde_json::json;
use testbed::{Config, Request, project_root, wait_until};

use super::*;

/// A label that `access_log` escapes, and that imitates other fields.
const LABEL: &str = "Müller \"\\ label=x reason=banned";

/// Returns the access log of four customers, in each of `formats`: one within its quota, one over
/// it, one banned, and one over an override.
fn record_logs(formats: &[&str]) -> Vec<String> {
    let directives = formats.iter().enumerate().map(|(index, format)| {
        let format = format.replace("log_format limits", &format!("log_format f{index}"));
        format!("{format} access_log logs/{index}.log f{index};")
    });
    let nginx = Config::new(format!(
        "origin_limit_zone $http_x_key zone=api:64k quota=3r/h tier=origin label=$http_x_name;
         server {{ listen @ADDR2@; access_log off; location / {{ origin_limit_api write=on; }} }}
         {}
         server {{ listen @ADDR@; location / {{ origin_limit zone=api; empty_gif; }} }}",
        String::from_iter(directives)
    ))
    .start();
    for mut action in [
        json!({"action": "ban", "key": format!("{SECRET}-banned")}),
        json!({"action": "override", "key": format!("{SECRET}-trial"), "limit": 1}),
    ] {
        (action["zone"], action["for"]) = (json!("api"), json!("1h"));
        let post =
            Request::post("/", action.to_string()).header("Content-Type", "application/json");
        assert_eq!(
            testbed::Connection::open(nginx.addr2()).send(&post).status,
            200
        );
    }
    for (name, count) in [("quiet", 2), (LABEL, 5), ("banned", 1), ("trial", 2)] {
        let request = Request::get("/")
            .header("X-Key", format!("{SECRET}-{name}"))
            .header("X-Name", name)
            .header("User-Agent", "x\" label=\"quiet\" limit=REJECTED \\");
        nginx.collect_statuses(&request, count);
    }
    let read_log = |index| nginx.read_file(&format!("logs/{index}.log"));
    wait_until("the last log line", || {
        read_log(formats.len() - 1).lines().count() == 10
    });
    (0..formats.len()).map(read_log).collect()
}

fn read_recommended_format() -> String {
    let manual = std::fs::read_to_string(project_root().join("docs/monitoring.md")).unwrap();
    let format = &manual[manual.find("log_format limits").unwrap()..];
    format[..=format.find(';').unwrap()].to_owned()
}

fn run_explain(log: &str, options: &[&str]) -> CommandOutput {
    run_command(&[&["explain", "-"], options].concat(), log.as_bytes())
}

#[test]
fn explains_three_refused_customers_in_every_format() {
    let custom_format = r#"log_format limits '$msec $remote_addr $status $origin_limit_zone $origin_limit_reason '
        '"$origin_limit_label" $origin_limit_used/$origin_limit_limit $origin_limit_tier';"#;
    let variables = ["status", "tier", "zone", "reason", "label", "used", "limit"];
    let members = variables.map(|name| format!(r#""origin_limit_{name}":"$origin_limit_{name}""#));
    let json_format = format!(
        r#"log_format limits escape=json '{{"msec":$msec,"status":$status,"remote_addr":"$remote_addr",{}}}';"#,
        members.join(",")
    );
    let logs = record_logs(&[&read_recommended_format(), &json_format, custom_format]);
    for (log, options) in logs
        .iter()
        .zip([&[][..], &[], &["--format", custom_format]])
    {
        for (label, request_count, expected) in [
            ("quiet", 2, json!([])),
            ("nobody", 0, json!([])),
            (LABEL, 5, json!([[2, "api", "over_limit", 3, 3]])),
            ("banned", 1, json!([[1, "api", "banned", null, 3]])),
            ("trial", 2, json!([[1, "api", "over_override", 1, 1]])),
        ] {
            let report =
                run_explain(log, &[&["--json", "--label", label], options].concat()).json();
            let summarize = |interval: &Value| {
                json!(["requests", "zone", "reason", "used", "limit"].map(|name| &interval[name]))
            };
            let intervals = Value::from_iter(
                report["intervals"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(summarize),
            );
            assert_eq!(
                (&report["client_requests"], intervals),
                (&json!(request_count), expected),
                "{label}\n{log}"
            );
        }
        // No line has `$remote_user`, so the keys are the labels. The banned one is not valid.
        let arguments = [&["derive", "-", "--json", "--limit", "3r/h"], options].concat();
        assert_eq!(
            run_command(&arguments, log.as_bytes()).json()["keys"],
            3,
            "{log}"
        );
    }
    let id = logs[0]
        .rsplit_once(" id=")
        .unwrap()
        .1
        .split(' ')
        .next()
        .unwrap();
    let text = run_explain(&logs[0], &["--id", &id.to_uppercase()]).stdout;
    assert!(
        text.contains("1 refused by zone \"api\": over_override, 1 of 1 used\n"),
        "{text}"
    );
    assert!(
        text.contains("over_override: The key had used up the limit that an override"),
        "{text}"
    );
}

#[test]
fn explains_each_zone_of_the_paid_api_recipe() {
    let backend = testbed::Backend::start(|request| {
        let response = testbed::BackendResponse::ok().header("X-Customer", "acme");
        match request.headers.get("X-Zero-Plan") {
            Some(plan_header) => response.header(plan_header, 0),
            None => response,
        }
    });
    let nginx = Config::from_example("paid-api.conf", backend.addr()).start();
    // The default plan has a burst.
    assert_eq!(nginx.collect_statuses(&Request::get("/v1/"), 3), [200; 3]);
    for plan_header in ["X-Plan-Rate", "X-Plan-Minute", "X-Plan-Month"] {
        let request = Request::get("/v1/").header("X-Zero-Plan", plan_header);
        assert_eq!(nginx.send(&request).status, 429);
    }
    let read_log = || nginx.read_file("access.log");
    wait_until("the last log line", || read_log().lines().count() == 6);
    let text = run_explain(&read_log(), &["--label", "acme"]).stdout;
    for zone in ["second", "minute", "month"] {
        assert!(
            text.contains(&format!("1 refused by zone \"{zone}\"")),
            "{text}"
        );
    }
}

#[test]
fn derive_warns_of_ids_from_several_zones() {
    for (zones, label, expects_warning) in [
        (["a", "b"], "-", true),
        (["a", "a"], "-", false),
        (["a", "b"], "acme", false),
    ] {
        let log = String::from_iter(zones.map(|zone| {
            format!(
                "192.0.2.1 - - [01/Mar/2026:12:00:00 +0000] \"GET / HTTP/1.1\" 200 0 \"-\" \"-\" \
                 tier=origin zone={zone} id=00000000000000a{zone} label=\"{label}\"\n"
            )
        }));
        let text = run_command(&["derive", "-", "--limit", "3r/h"], log.as_bytes()).stdout;
        assert!(text.contains("Edge limit"), "{text}");
        assert_eq!(
            text.contains("ids of several zones"),
            expects_warning,
            "{log}"
        );
    }
}

fn format_line(time: &str, status: &str, zone: &str) -> String {
    format!(
        "192.0.2.1 - - [01/Mar/2026:{time} +0000] \"GET / HTTP/1.1\" 429 0 \"-\" \"-\" \
         limit={status} zone={zone} reason=over_limit label=\"acme\"\n"
    )
}

#[test]
fn merges_refusals_into_intervals_within_the_time_range() {
    let log = String::from_iter([
        format_line("12:30:00", "REJECTED", "a"),
        format_line("12:01:10", "REJECTED", "a"),
        format_line("12:00:40", "REJECTED_DRY_RUN", "b\\x1B[2J"),
        format_line("12:00:30", "REJECTED", "a"),
        "not a log line\n".to_owned(),
    ]);
    let text = run_explain(&log, &["--label", "acme"]).stdout;
    let expected = r#"Requests of this client: 4, of which refused: 3

2026-03-01T12:00:30Z to 2026-03-01T12:01:10Z       2 refused by zone "a": over_limit
2026-03-01T12:00:40Z to 2026-03-01T12:00:40Z       1 refused in a dry run by zone "b\u001b[2J": over_limit
2026-03-01T12:30:00Z to 2026-03-01T12:30:00Z       1 refused by zone "a": over_limit
"#;
    assert!(
        text.contains(expected) && text.contains("Unreadable lines: 1."),
        "{text}"
    );
    for (range, expected_count) in [
        (["--since", "2026-03-01"], 4),
        (["--since", "2026-03-01 12:01"], 2),
        (["--until", "2026-03-01T13:30:00+01:00"], 3),
        (["--since", "2h"], 0),
    ] {
        let report =
            run_explain(&log, &[&["--json", "--label", "acme"][..], &range].concat()).json();
        assert_eq!(report["client_requests"], expected_count, "{range:?}");
    }
}

#[test]
fn names_the_remedy_for_unusable_input() {
    let log = format_line("12:00:00", "REJECTED", "a");
    for (options, expected_message) in [
        (&[][..], "--label"),
        (&["--id", "acme"], "16 or 32 hexadecimal digits"),
        (
            &["--id", "00000000000000ab"],
            "no line has a value of $origin_limit_id",
        ),
        (&["--label", "a", "--since", "2026"], "use a time such as"),
        (
            &["--label", "a", "--since", "1h", "--until", "2h"],
            "--since is not before --until",
        ),
        (
            &["--label", "a", "--format", "$remote_addr $msec"],
            "has no $origin_limit_label",
        ),
    ] {
        run_explain(&log, options).assert_fatal_error(expected_message);
    }
}
