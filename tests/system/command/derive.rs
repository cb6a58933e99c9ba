use std::fs;
use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use serde_json::json;
use testbed::{Config, Request, wait_until};

use super::*;

fn format_log_line(address: &str, key: &str, second: u32) -> String {
    let (day, hour, minute) = (1 + second / 86_400, second / 3600 % 24, second / 60 % 60);
    let time = format!(
        "{day:02}/Mar/2026:{hour:02}:{minute:02}:{:02} +0000",
        second % 60
    );
    let key = if key == "-" {
        key.to_owned()
    } else {
        format!("{SECRET}{key}")
    };
    format!("{address} - {key} [{time}] \"GET /v1/ HTTP/1.1\" 200 2 \"-\" \"curl\"\n")
}

/// For a limit of 10r/m: 197 addresses with 1 key, two with 3 keys, one with 9, and one key over
/// the limit.
fn build_sample_log() -> Vec<String> {
    let mut lines = Vec::new();
    for client_index in 0..197 {
        lines.push(format_log_line(
            &format!("198.51.100.{client_index}"),
            &format!("home{client_index}"),
            client_index,
        ));
    }
    for (address, keys) in [("192.0.2.1", 3), ("192.0.2.2", 3), ("192.0.2.9", 9)] {
        for request in 0..keys * 10 {
            lines.push(format_log_line(
                address,
                &format!("{address}/{}", request % keys),
                300 + request / keys,
            ));
        }
    }
    lines.extend((0..100).map(|_| format_log_line("203.0.113.66", "flooder", 400)));
    lines.push(format_log_line("203.0.113.1", "-", 500));
    lines
}

fn run_derive(options: &[&str], log: impl AsRef<[u8]>) -> CommandOutput {
    run_command(
        &[&["derive", "-", "--limit", "10r/m"], options].concat(),
        log.as_ref(),
    )
}

#[test]
fn measures_keys_per_address_and_replays_each_edge() {
    let report = run_derive(
        &["--json", "--edge", "20r/m", "--edge", "rate=2r/s burst=200"],
        build_sample_log().concat(),
    )
    .json();
    let count_fields = [
        "requests",
        "requests_without_key",
        "keys",
        "keys_over_limit",
        "compliant_requests",
        "addresses",
    ];
    assert_eq!(
        count_fields.map(|name| &report[name]),
        [448, 1, 213, 1, 347, 202]
    );
    let keys = &report["keys_per_address"];
    assert_eq!([&keys["p50"], &keys["p99"], &keys["max"]], [1, 3, 9]);
    assert_eq!(
        keys["histogram"][2],
        json!({"from": 3, "to": 4, "addresses": 2})
    );
    assert_eq!(
        report["busiest_addresses"][0],
        json!({"address": "192.0.2.9", "keys": 9, "requests": 90})
    );

    let build_address_row = |address, keys, refused| json!({"address": address, "keys": keys, "compliant_refused": refused});
    let expected_addresses = [
        build_address_row("192.0.2.9", 9, 70),
        build_address_row("192.0.2.1", 3, 10),
        build_address_row("192.0.2.2", 3, 10),
    ];
    let expected_edges = json!([
        {"limit": "60r/m", "refused": 70, "compliant_refused": 30, "addresses": [build_address_row("192.0.2.9", 9, 30)]},
        {"limit": "20r/m", "refused": 170, "compliant_refused": 90, "addresses": expected_addresses},
        {"limit": "rate=2r/s burst=200", "refused": 0, "compliant_refused": 0, "addresses": []},
    ]);
    let mut actual_edges = report["edges"].clone();
    for (index, most_refused) in [json!(40), json!(80), Value::Null].iter().enumerate() {
        let rows = actual_edges[index]
            .as_object_mut()
            .unwrap()
            .remove("most_refused");
        assert_eq!(&rows.unwrap()[0]["refused"], most_refused);
    }
    assert_eq!(actual_edges, expected_edges);
}

#[test]
fn prints_a_directive_that_nginx_accepts() {
    for (limit, expected) in [
        ("10r/m", "guards=10r/m keys_per_ip=3 burst_factor=1.5;"),
        ("10 window=30s", "quota=45 window=30s;"),
    ] {
        let arguments = ["derive", "-", "--limit", limit, "--burst-factor", "1.5"];
        let output = run_command(&arguments, build_sample_log().concat().as_bytes());
        let directive = output
            .stdout
            .lines()
            .find(|line| line.contains("origin_limit_zone"))
            .unwrap();
        assert!(directive.ends_with(expected), "{directive}");
        assert!(
            output
                .stdout
                .contains("refused 45 of 347 requests of compliant clients"),
            "{}",
            output.stdout
        );
        let check = Config::new(directive).check();
        assert!(check.ok, "{}", check.output);
    }
}

#[test]
fn report_is_independent_of_file_order_and_encoding() {
    let lines = build_sample_log();
    let expected = run_derive(&["--json"], lines.concat()).json();

    // Two nodes' logs overlap in time.
    let take_alternate_lines = |start_index| {
        lines
            .iter()
            .skip(start_index)
            .step_by(2)
            .map(String::as_str)
            .collect::<String>()
    };
    let directory = tempfile::tempdir().unwrap();
    let [gzip_path, crlf_path] =
        ["a.log.2.gz", "b.log"].map(|name| directory.path().join(name).display().to_string());
    let mut gzip = GzEncoder::new(fs::File::create(&gzip_path).unwrap(), Compression::fast());
    gzip.write_all(take_alternate_lines(0).as_bytes())
        .and_then(|()| gzip.try_finish())
        .unwrap();
    let text = format!(
        "\u{feff}{}",
        take_alternate_lines(1).replace('\n', "\r\n\r\n")
    );
    let invalid_utf8: Vec<u8> = text
        .bytes()
        .map(|byte| if byte == b'u' { 0xff } else { byte })
        .collect();
    fs::write(&crlf_path, invalid_utf8).unwrap();

    for logs in [[&gzip_path, &crlf_path], [&crlf_path, &gzip_path]] {
        assert_eq!(
            run_command(
                &["derive", logs[0], logs[1], "--limit", "10r/m", "--json"],
                b""
            )
            .json(),
            expected
        );
    }
    assert_eq!(
        run_derive(
            &["--json"],
            lines.iter().rev().map(String::as_str).collect::<String>()
        )
        .json(),
        expected
    );

    let gzip_bytes = fs::read(&gzip_path).unwrap();
    run_derive(&[], &gzip_bytes[..gzip_bytes.len() / 2]).assert_fatal_error("standard input: ");
}

#[test]
fn groups_addresses_as_the_module_does() {
    let addresses = [
        "2001:db8::1",
        "2001:db8::2:2",
        "2001:DB8:0:0:f::",
        "::ffff:192.0.2.1",
        "192.0.2.1",
        "::ffff:192.0.2.2",
    ];
    let log: String = addresses
        .iter()
        .map(|address| format_log_line(address, address, 0))
        .collect();
    let report = run_derive(&["--json"], log).json();
    let expected = [("2001:db8::/64", 3), ("192.0.2.1", 2), ("192.0.2.2", 1)];
    let expected =
        expected.map(|(address, keys)| json!({"address": address, "keys": keys, "requests": keys}));
    assert_eq!(report["busiest_addresses"], json!(expected));
}

#[test]
fn warns_when_the_log_spans_less_than_a_week() {
    let has_short_log_warning = |last_second| {
        run_derive(
            &[],
            format_log_line("::1", "a", 0) + &format_log_line("::1", "a", last_second),
        )
        .stdout
        .contains("under a week")
    };
    assert_eq!(
        [
            has_short_log_warning(6 * 86_400),
            has_short_log_warning(7 * 86_400)
        ],
        [true, false]
    );
}

#[test]
fn counts_unparsable_lines_and_prints_the_first_redacted() {
    let log = format_log_line("::1", "a", 0) + "\n" + &format_log_line("nowhere", "b", 0) + SECRET;
    let output = run_derive(&[], &log);
    assert!(
        output
            .stdout
            .contains("unreadable 2; the first is standard input, line 3: it has no IP address"),
        "{output:?}"
    );
    assert!(
        output
            .stdout
            .contains("xxxxxxx - xxxxxxx [xx/xxx/xxxx:xx:xx:xx xxxxx]"),
        "{output:?}"
    );
}

#[test]
fn unusable_input_reports_the_cause() {
    run_derive(&[], "\n\n").assert_fatal_error("the log is empty");
    run_derive(&[], SECRET).assert_fatal_error("does not match the log format (see --format)");
    run_derive(&[], r#"{"ip":"::1"}"#).assert_fatal_error("--address");
    run_derive(&[], format_log_line("::1", "-", 0)).assert_fatal_error("--key");
    run_derive(&["--key", "$http_x_key"], format_log_line("::1", "a", 0))
        .assert_fatal_error("combined format lacks");
    run_derive(&["/no/such.log"], "").assert_fatal_error("/no/such.log: No such file");
    run_derive(&["--edge", "fast"], "").assert_fatal_error("\"fast\"");
}

#[test]
fn parses_combined_custom_and_json_logs_from_nginx() {
    const CUSTOM_FORMAT: &str = r#"log_format custom '$time_local $request $status "$http_user_agent" ' '$remote_addr key=$http_x_key';"#;
    let nginx = Config::new(format!(
        r#"{CUSTOM_FORMAT}
           log_format json escape=json '{{"msec":$msec,"ua":"$http_user_agent","ip":"$remote_addr","key":"$http_x_key"}}';
           server {{
               listen @ADDR@;
               access_log logs/combined; access_log logs/custom custom; access_log logs/json json;
               return 204;
           }}"#
    ))
    .start();
    // The credentials are "s3cret1:" and "s3cret2:" in base64.
    for (key, basic_credentials) in [
        (b"s3cret\xfe\"", "czNjcmV0MTo="),
        (b"s3cret\xff\"", "czNjcmV0Mjo="),
    ] {
        let request = Request::get("/")
            .header("X-Key", key)
            .header("User-Agent", b"a\" \\\xff");
        nginx.send(&request.header("Authorization", format!("Basic {basic_credentials}")));
    }
    for (name, options) in [
        ("logs/combined", &[][..]),
        (
            "logs/custom",
            &["--format", CUSTOM_FORMAT, "--key", "http_x_key"],
        ),
        ("logs/json", &["--address", "ip", "--key", "key"]),
    ] {
        wait_until("the access log", || {
            nginx.read_file(name).lines().count() == 2
        });
        let report = run_derive(
            &[&["--json"], options].concat(),
            fs::read(nginx.directory().join(name)).unwrap(),
        )
        .json();
        assert_eq!(
            report["busiest_addresses"],
            json!([{"address": "127.0.0.1", "keys": 2, "requests": 2}]),
            "{name}"
        );
    }
}
