//! `derive` on logs with container or syslog framing, and on nested JSON.

use serde_json::json;

use super::*;

const TIMESTAMP: &str = "2027-01-02T12:00:00.123456789Z";

fn run_derive(options: &[&str], lines: impl Iterator<Item = String>) -> Value {
    let log: String = lines.map(|line| line + "\n").collect();
    let arguments = [&["derive", "-", "--limit", "2r/m", "--json"], options].concat();
    run_command(&arguments, log.as_bytes()).json()
}

/// Yields (address, key, user agent). The last user agent exceeds 16 KiB, so container runtimes
/// split its line.
fn generate_requests() -> impl Iterator<Item = (&'static str, String, String)> {
    let addresses = ["192.0.2.1", "192.0.2.1", "2001:db8::", "2001:db8::7"];
    (0..12).map(move |index| {
        let user_agent = "curl: 8 | x".repeat(if index == 11 { 4_000 } else { 1 });
        (
            addresses[index % 4],
            format!("{SECRET}{}", index % 5),
            user_agent,
        )
    })
}

fn wrap_as_docker_json(line: &str) -> String {
    let text = format!("{line}\n");
    let records = text.as_bytes().chunks(16_384).map(|part| {
        let log = json!(str::from_utf8(part).unwrap());
        format!(r#"{{"log":{log},"stream":"stdout","time":"{TIMESTAMP}"}}"#)
    });
    records.collect::<Vec<_>>().join("\n")
}

fn wrap_as_cri(line: &str) -> String {
    match line.split_at_checked(16_384) {
        Some((part, rest)) => format!("{TIMESTAMP} stdout P {part}\n{}", wrap_as_cri(rest)),
        None => format!("{TIMESTAMP} stdout F {line}"),
    }
}

#[test]
fn strips_container_and_syslog_framing() {
    const KEY_FIRST_FORMAT: &str = "$remote_user|$remote_addr|$http_user_agent|$msec";
    let format_combined = |(address, key, user_agent)| {
        format!(
            "{address} - {key} [01/Mar/2026:00:00:00 +0000] \"GET / HTTP/1.1\" 200 2 \"-\" \"{user_agent}\""
        )
    };
    let format_json = |(address, key, user_agent)| {
        json!({"agent": user_agent, "remote_addr": address, "remote_user": key, "time": 1_772_323_200})
            .to_string()
    };
    let format_custom = |(address, key, user_agent): (_, _, String)| {
        format!(
            "{key}|{address}|{}|1772323200.000",
            user_agent.replace('|', "/")
        )
    };
    let logs: [(&[&str], Vec<String>); 3] = [
        (&[], generate_requests().map(format_combined).collect()),
        (&[], generate_requests().map(format_json).collect()),
        (
            &["--format", KEY_FIRST_FORMAT],
            generate_requests().map(format_custom).collect(),
        ),
    ];
    // `#` is replaced by a digit that varies per line, like container names and PIDs.
    let prefixes = [
        "web-#  | ",
        "\x1b[36mproject_web_#  |\x1b[0m ",
        "web-#  | 2027-01-02T12:00:0#.123456789Z ",
        "[pod/web-#/nginx] ",
        "Jan  2 12:00:0# node# nginx: ",
        "Jan 02 12:00:0# node# nginx[4#]: ",
        "<190>Jan 12 12:00:0# nginx: ",
        "2027-01-02T12:00:0#.123456+01:00 node# nginx: ",
        "<190>1 2027-01-02T12:00:0#Z node# nginx 4# - - ",
        "<190>1 2027-01-02T12:00:0#Z node# nginx - - [meta a=\"b c\"][x] ",
        "api#.example.com:443 ",
        "[2001:db8::#]:443 ",
        "Jan  2 12:00:0# node# nginx: _:80 ",
    ];
    for (options, lines) in logs {
        let expected = run_derive(options, lines.iter().cloned());
        assert_eq!([&expected["requests"], &expected["keys"]], [12, 5]);
        for prefix in prefixes {
            let indexed_lines = lines.iter().enumerate();
            let wrapped_lines = indexed_lines
                .map(|(index, line)| prefix.replace('#', &(index % 10).to_string()) + line);
            assert_eq!(run_derive(options, wrapped_lines), expected, "{prefix}");
        }
        for wrap in [wrap_as_docker_json, wrap_as_cri] {
            let wrapped_lines = lines.iter().map(|line| wrap(line));
            assert_eq!(run_derive(options, wrapped_lines), expected, "{}", wrap(""));
        }
    }
}

#[test]
fn does_not_strip_a_format_prefix_that_resembles_framing() {
    for (format, line) in [
        (
            "$remote_addr:$remote_port $msec $remote_user",
            "192.0.2.1:5000 1772323200.000 a",
        ),
        (
            "$time_iso8601 $remote_addr $remote_user",
            "2026-03-01T00:00:00+00:00 192.0.2.1 a",
        ),
        (
            "$remote_user | $remote_addr | $msec",
            "a | 192.0.2.1 | 1772323200.000",
        ),
    ] {
        let report = run_derive(&["--format", format], [line.to_owned()].into_iter());
        assert_eq!(report["from"], "2026-03-01T00:00:00Z");
        assert_eq!(report["busiest_addresses"][0]["address"], "192.0.2.1");
    }
}

#[test]
fn dotted_path_selects_a_nested_json_field() {
    let flat_lines = generate_requests().map(|(address, key, _)| {
        json!({"remote_addr": address, "remote_user": key, "status": 200, "ts": 1_772_323_200})
            .to_string()
    });
    let expected = run_derive(&[], flat_lines);
    let options = [
        "--key",
        "user.name",
        "--address",
        "source.ip",
        "--status",
        "http.response.code",
    ];
    let json_layouts: [fn(&str, &str) -> Value; 3] = [
        |ip, name| json!({"log": {"level": "info"}, "name": "no", "source": {"ip": ip}, "user": {"id": {"name": "no"}, "name": name}, "http": {"response": {"code": 200}}}),
        |ip, name| json!({"source.ip": ip, "user.name": name, "user": "no", "http": {"response.code": "200"}}),
        |ip, name| json!({"source": {"ip": [ip]}, "user": {"name": [name]}, "http.response": {"code": 200}, "request_time": {"s": true}}),
    ];
    for build_json in json_layouts {
        let lines = generate_requests().map(|(address, key, _)| {
            let mut line = build_json(address, &key);
            line["ts"] = 1_772_323_200.into();
            line.to_string()
        });
        assert_eq!(run_derive(&options, lines), expected);
    }
}
