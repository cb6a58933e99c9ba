use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

/// 2 January 2027, 12:00:00 UTC.
const TEST_TIME_MILLIS: u64 = 1_798_891_200_000;
const COMBINED_LINE: &str =
    r#"192.0.2.7 - alice [02/Jan/2027:13:00:00 +0100] "GET / HTTP/1.1" 200 5 "-" "curl""#;

static NO_DECISION: LoggedDecision = LoggedDecision::EMPTY;

fn create_key_parser(layout: &Layout) -> Result<Parser, template::Error> {
    Parser::new(layout, ReadPurpose::Keys)
}

fn create_layout(format: Option<&str>, key: &str) -> Layout {
    Layout {
        format: format.map(str::to_owned),
        key: Some(key.to_owned()),
        address: "remote_addr".to_owned(),
        time: None,
        status: None,
        duration: None,
    }
}

fn create_parser(format: Option<&str>) -> Parser {
    create_key_parser(&create_layout(format, "remote_user")).unwrap()
}

fn build_expected_entry() -> Result<Entry<'static>, LineError> {
    Ok(Entry {
        unix_millis: TEST_TIME_MILLIS,
        address: [192, 0, 2, 7].into(),
        key: Some(b"alice"),
        status: None,
        timing: TimestampKind::End,
        decision: &NO_DECISION,
    })
}

fn clear_status(entry: Entry) -> Entry {
    Entry {
        status: None,
        ..entry
    }
}

fn read_lines(bytes: &[u8]) -> Vec<(u64, Vec<u8>)> {
    let mut lines = Lines::new(bytes).unwrap();
    std::iter::from_fn(|| {
        lines
            .next_line()
            .unwrap()
            .map(|(line_number, line)| (line_number, line.to_vec()))
    })
    .collect()
}

#[test]
fn reads_combined_and_json_lines_without_a_format() {
    for line in [
        COMBINED_LINE,
        &format!(r#"{COMBINED_LINE} "10.1.1.1" 0.003"#),
        r#"{"remote_addr":"192.0.2.7","remote_user":"alice","time_iso8601":"2027-01-02T07:00:00-05:00"}"#,
        r#"{"msec":1798891200.000,"x":{"remote_user":["no"]},"remote_user":"al\u0069ce","remote_addr":"192.0.2.7:443"}"#,
        r#"{"@timestamp":1798891200000,"remote_user":"alice","remote_addr":"10.9.9.9, 192.0.2.7"}"#,
    ] {
        assert_eq!(
            create_parser(None).parse(line.as_bytes()).map(clear_status),
            build_expected_entry(),
            "{line}"
        );
    }
}

#[test]
fn reads_any_log_format() {
    for (format, line) in [
        (
            "$time_local $request $remote_addr $remote_user",
            "02/Jan/2027:12:00:00 +0000 GET / HTTP/1.1 192.0.2.7 alice",
        ),
        (
            r"${msec}s\t$remote_user\t$remote_addr",
            "1798891200.000s\talice\t192.0.2.7",
        ),
        (
            "$upstream_addr $msec $remote_addr $remote_user",
            "a:1, b:2 : c:3 1798891200.000 192.0.2.7 alice",
        ),
        (
            r#""$http_user_agent" $msec $remote_addr $remote_user"#,
            r#""a\" b\\" 1798891200.000 192.0.2.7 alice"#,
        ),
        (
            "log_format main escape=json '$remote_addr \"$remote_user\" '\n   \"\\\"$time_iso8601\\\"\";",
            r#"192.0.2.7 "alice" "2027-01-02T12:00:00+00:00""#,
        ),
    ] {
        assert_eq!(
            create_parser(Some(format)).parse(line.as_bytes()),
            build_expected_entry(),
            "{format}"
        );
    }
}

#[test]
fn ignores_key_if_dash_absent_or_status_401() {
    for line in [
        &COMBINED_LINE.replace("alice", "-"),
        &COMBINED_LINE.replace(" 200 ", " 401 "),
        r#"{"remote_addr":"::1","msec":1798891200}"#,
        r#"{"remote_addr":"::1","msec":1798891200,"remote_user":null}"#,
        r#"{"remote_addr":"::1","msec":1798891200,"remote_user":"guess","status":401}"#,
    ] {
        assert_eq!(
            create_parser(None).parse(line.as_bytes()).unwrap().key,
            None,
            "{line}"
        );
    }
}

#[test]
fn reads_optional_duration_only_from_trusted_fields() {
    let get_duration = |format, line: &str| {
        let mut parser = create_parser(format);
        TEST_TIME_MILLIS - parser.parse(line.as_bytes()).unwrap().unix_millis
    };
    let format = Some(r#"$msec $remote_addr $remote_user "$host" $request_time"#);
    assert_eq!(
        get_duration(format, r#"1798891200.000 ::1 a "h" 2.500"#),
        2_500
    );
    for rest in [r#""h" -"#, r#""h" 1798891200"#, r#""h" -3"#, r#""h""#] {
        assert_eq!(
            get_duration(format, &format!("1798891200.000 ::1 a {rest}")),
            0
        );
    }
    assert_eq!(
        get_duration(None, &format!(r#"{COMBINED_LINE} request_time="2.500""#)),
        2_000
    );
    assert_eq!(
        get_duration(None, &COMBINED_LINE.replace("curl", "curl rt=5 x")),
        0
    );
}

#[test]
fn joins_partial_container_lines_per_stream_up_to_max_length() {
    let format_record = |rest: &str| format!("2027-01-02T12:00:00Z {rest}\n");
    let log = ["stdout P a ", "stderr F error", "stdout F b"].map(format_record);
    let expected = [(2, b"error".to_vec()), (3, b"a b".to_vec())];
    assert_eq!(read_lines(log.concat().as_bytes()), expected);

    let oversized =
        format_record(&format!("stdout P {}", "a".repeat(MAX_LINE_BYTES / 2))).repeat(5);
    let lines = read_lines((oversized + &format_record("stdout F")).as_bytes());
    assert_eq!(lines[0].1.len(), MAX_LINE_BYTES + 1);
}

#[test]
fn distinguishes_json_keys_with_invalid_utf8() {
    let key = |byte| {
        let line = [
            br#"{"remote_addr":"::1","msec":1798891200,"remote_user":"k"#,
            &[byte][..],
            b"\"}",
        ]
        .concat();
        create_parser(None)
            .parse(&line)
            .unwrap()
            .key
            .unwrap()
            .to_vec()
    };
    assert_ne!(key(0xfe), key(0xff));
}

#[test]
fn reports_specific_line_errors() {
    for (line, error) in [
        ("hello".to_owned(), LineError::Mismatch),
        ("[{}]".to_owned(), LineError::NotJson),
        ("{\"remote_addr\":".to_owned(), LineError::NotJson),
        (
            COMBINED_LINE.replace("192.0.2.7", "unix:"),
            LineError::Address,
        ),
        (COMBINED_LINE.replace("02/Jan", "31/Feb"), LineError::Time),
        (
            r#"{"remote_addr":"::1","time":0.003}"#.to_owned(),
            LineError::Time,
        ),
        ("BZh9\0\0".to_owned(), LineError::Binary),
        (
            COMBINED_LINE.to_owned() + &" ".repeat(MAX_LINE_BYTES),
            LineError::TooLong,
        ),
    ] {
        assert_eq!(create_parser(None).parse(line.as_bytes()), Err(error));
    }
}

#[test]
fn reports_specific_format_errors() {
    for (format, message) in [
        (
            "$remote_addr $msec",
            "no $remote_user: name the right variable with --key",
        ),
        ("$remote_addr $remote_user", "with --time"),
        (
            "$remote_addr$remote_user $msec",
            "nothing between $remote_addr and $remote_user",
        ),
        ("$remote_addr ${msec", "with no \"}\""),
        ("log_format main '$remote_addr", "not closed"),
    ] {
        let error = create_key_parser(&create_layout(Some(format), "remote_user"))
            .err()
            .unwrap()
            .to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn handles_crlf_bom_blank_lines_and_gzip() {
    let expected = [(1, b"one".to_vec()), (3, b"tw\xffo".to_vec())];
    let crlf_with_bom = b"\xef\xbb\xbfone\r\n \r\n\xef\xbb\xbftw\xffo";
    assert_eq!(read_lines(b"one\n\ntw\xffo\n"), expected);
    assert_eq!(read_lines(crlf_with_bom), expected);

    let mut members = Vec::new();
    for part in crlf_with_bom.chunks(9) {
        let mut gzip = flate2::write::GzEncoder::new(&mut members, flate2::Compression::fast());
        gzip.write_all(part).unwrap();
        gzip.finish().unwrap();
    }
    assert_eq!(read_lines(&members), expected);
    assert_eq!(read_lines(b"\xff\xfeo\0n\0e\0\r\0\n\0"), expected[..1]);
}

#[test]
fn truncates_oversized_line_and_reads_next() {
    let lines = read_lines(&[&vec![b'a'; 3 * MAX_LINE_BYTES][..], b"\nnext"].concat());
    assert_eq!(lines[0].1.len(), MAX_LINE_BYTES + 1);
    assert_eq!(lines[1], (2, b"next".to_vec()));
}

/// Escapes `value` as nginx's default log escaping does.
fn escape_log_value(value: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' | ..0x20 | 0x7f.. => format!("\\x{byte:02X}"),
        _ => char::from(byte).to_string(),
    };
    value.iter().map(escape).collect()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn round_trips_generated_log_formats(
        order in Just(vec![0, 1, 2, 3]).prop_shuffle(),
        separator in prop::sample::select(vec![" ", "\t", "|", " - ", ";x="]),
        address: IpAddr,
        key in prop::collection::vec(any::<u8>(), 2..40),
        user_agent: Vec<u8>,
        unix_millis in 1_000_000_000_000..4_000_000_000_000u64,
    ) {
        let key = escape_log_value(&key);
        let columns = [
            ("$remote_addr", address.to_string()),
            ("\"$http_x_api_key\"", format!("\"{key}\"")),
            ("${msec}", format!("{}.{:03}", unix_millis / 1000, unix_millis % 1000)),
            ("\"$http_user_agent\"", format!("\"{}\"", escape_log_value(&user_agent))),
        ];
        let (names, values): (Vec<_>, Vec<_>) = order.iter().map(|&index: &usize| columns[index].clone()).unzip();
        let mut parser = create_key_parser(&create_layout(Some(&names.join(separator)), "http_x_api_key")).unwrap();
        let line = values.join(separator);
        prop_assert_eq!(parser.parse(line.as_bytes()), Ok(Entry { unix_millis, address, key: Some(key.as_bytes()), status: None, timing: TimestampKind::End, decision: &NO_DECISION }));
    }

    #[test]
    fn extracts_key_from_line_without_panic_for_any_format(
        fragments in prop::collection::vec(prop::sample::select(vec![
            "$", "${", "}", "'", "\"", "\\", " ", "é", ",", "log_format ", "$request", "$time_local", "$status",
        ]), 0..8),
        index in 0..4usize,
        tail in r#"[ "\\,:a-]{0,12}"#,
    ) {
        let mut format = vec!["$remote_addr ", "$msec ", "$remote_user"];
        format.splice(index..index, fragments);
        if let Ok(mut parser) = create_key_parser(&create_layout(Some(&format.concat()), "remote_user")) {
            let line = format!("::1 1798891200.000 {tail}");
            if let Ok(Entry { key: Some(key), .. }) = parser.parse(line.as_bytes()) {
                prop_assert!(line.contains(str::from_utf8(key).unwrap()));
            }
        }
    }

    #[test]
    fn parses_valid_line_after_corrupted_line(
        json: bool,
        mutations in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..6),
        truncation: prop::sample::Index,
    ) {
        let valid_line = match json {
            true => r#"{"remote_addr":"192.0.2.7","remote_user":"alice","time":"2027-01-02T12:00:00Z"}"#,
            false => COMBINED_LINE,
        };
        let mut line = valid_line.as_bytes().to_vec();
        mutations.iter().for_each(|(index, byte)| *index.get_mut(&mut line) = *byte);
        let mut parser = create_parser(None);
        for corrupted in [&line[..], &line[..truncation.index(line.len())]] {
            let _ = parser.parse(corrupted);
            prop_assert!(mask_line(corrupted).chars().all(|c| c == 'x' || !c.is_alphanumeric()));
            prop_assert_eq!(parser.parse(valid_line.as_bytes()).map(clear_status), build_expected_entry());
        }
    }
}

/// Generates files from container wrappers, encodings and line terminators, with random corruption.
#[test]
fn parses_valid_line_after_random_fragments() {
    const FRAGMENTS: &[&[u8]] = &[
        COMBINED_LINE.as_bytes(),
        br#"{"remote_addr":"::1","user":{"name":["a"]},"msec":1798891200.5,"request_time":1e9}"#,
        br#"{"log":"::1 - a [02/Jan/2027:13:00:00 +0100] \"GET /\" 200\n","stream":"stdout"}"#,
        b"2027-01-02T12:00:00Z stderr P ",
        b"2027-01-02T12:00:00Z stdout F ",
        b"<190>1 2027-01-02T12:00:00Z host nginx - - [a] ",
        b"<190>Jan  2 12:00:00 host nginx[1]: ",
        b"web-1  |\x1b[0m ",
        b"[pod/a] ",
        b"[::1]:443 ",
        b" rt=\"9",
        b"{\"user\":[[[[[[[[",
        b"\xef\xbb\xbf",
        b"\xff\0",
        b"\r",
        b"\n",
    ];
    let mut rng = fastrand::Rng::with_seed(7);
    let mut parser = create_key_parser(&create_layout(None, "remote_user")).unwrap();
    let mut nested = create_key_parser(&create_layout(None, "user.name")).unwrap();
    for _ in 0..3_000 {
        let mut file = b"#\n".to_vec();
        for _ in 0..rng.usize(..12) {
            let fragment = rng.choice(FRAGMENTS).unwrap();
            let length = if rng.bool() {
                fragment.len()
            } else {
                rng.usize(..=fragment.len())
            };
            file.extend(fragment[..length].iter().map(|&byte| match rng.u8(..60) {
                0 => rng.u8(..),
                _ => byte,
            }));
        }
        let lines = read_lines(&[&file, &b"\n"[..], COMBINED_LINE.as_bytes()].concat());
        let ((_, last), preceding_lines) = lines.split_last().unwrap();
        for (_, line) in preceding_lines {
            let _ = (parser.parse(line), nested.parse(line));
        }
        assert_eq!(parser.parse(last).map(clear_status), build_expected_entry());
    }
}

#[test]
fn strips_a_leading_host_without_a_port() {
    for prefix in [
        "example.com",
        "*.example.com.",
        "localhost",
        "_",
        "-",
        "10.0.0.1",
        "[2001:db8::1]",
        "\"example.com\"",
        "https://example.com",
        "example.com 443",
        "web-1  | example.com",
        "Jan  2 12:00:00 host nginx: localhost",
    ] {
        let line = format!("{prefix} {COMBINED_LINE}");
        let mut parser = create_parser(None);
        let entry = parser.parse(line.as_bytes()).map(clear_status);
        assert_eq!(entry, build_expected_entry(), "{prefix}");
    }
}

#[test]
fn excludes_leading_host_from_leading_key() {
    let mut parser = create_parser(Some("$remote_user [$time_local] $remote_addr"));
    for (start, key) in [
        ("example.com alice", "alice"),
        ("alice.smith", "alice.smith"),
    ] {
        let line = format!("{start} [02/Jan/2027:13:00:00 +0100] 192.0.2.7");
        assert_eq!(
            parser.parse(line.as_bytes()).unwrap().key,
            Some(key.as_bytes())
        );
    }
}
