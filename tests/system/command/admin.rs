//! The administrative subcommands, against running nodes.

use serde_json::json;
use testbed::redis::Redis;
use testbed::{Backend, BackendResponse, Config, Nginx, Port, Request};

use super::*;
use crate::bans::{build_custom_site_config, build_site_config, call_api, send_requests};

fn format_api_url(nginx: &Nginx) -> String {
    format!("http://{}/status", nginx.addr2())
}

/// Runs `command` on the zone `api`, with `key` on standard input.
fn run_key_command(nginx: &Nginx, command: &str, key: &[u8]) -> CommandOutput {
    let url = format_api_url(nginx);
    let arguments: Vec<_> = command.split(' ').chain([&*url, "--zone", "api"]).collect();
    run_command(&arguments, key)
}

#[test]
fn looks_up_bans_overrides_and_resets_a_key() {
    let nginx = build_site_config("quota=3r/h").start();
    send_requests(&nginx, SECRET, 2);
    for (command, expected_output, expected_statuses) in [
        ("lookup", "2 of 3 used, 1 left. More is free in ", &[][..]),
        ("ban --for 10m", "It is banned for 10 min.", &[429]),
        ("bans", "Bans: 1\n", &[]),
        (
            "unban",
            "The ban is lifted. Cleared a usage of 2.",
            &[200, 200, 200, 429],
        ),
        (
            "override --limit 4 --for 1d",
            "An override sets its limit to 4 for 1 d.",
            &[200, 429],
        ),
        ("override --end", "The override has ended.", &[429]),
        ("reset", "Cleared a usage of 4.", &[]),
        ("reset", "Nothing was counted", &[200]),
    ] {
        let output = run_key_command(&nginx, command, b"s3cret\n");
        assert!(
            output.exit_code == 0 && output.stdout.contains(expected_output),
            "{command}: {output:?}"
        );
        assert_eq!(
            send_requests(&nginx, SECRET, expected_statuses.len()),
            expected_statuses,
            "{command}"
        );
    }
    let id = run_key_command(&nginx, "lookup --json", b"s3cret").json()["id"].take();
    let ban_output = run_key_command(
        &nginx,
        &format!("ban --json --for 1h --id {}", id.as_str().unwrap()),
        b"",
    );
    assert_eq!(ban_output.json()["ban"]["automatic"], false);
    assert_eq!(
        run_key_command(&nginx, "bans --json", b"").json()["bans"][0]["id"],
        id
    );
}

#[test]
fn key_input_accepts_bom_utf16_and_crlf() {
    let nginx = build_site_config("quota=3r/h").start();
    send_requests(&nginx, SECRET, 1);
    let utf16: Vec<u8> = "\u{feff}s3cret\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for (key, expected_usage) in [
        (&b"\xef\xbb\xbfs3cret\r\n\r\n"[..], 1),
        (&utf16, 1),
        (b"s3cret\xff", 0),
    ] {
        assert_eq!(
            run_key_command(&nginx, "lookup --json", key).json()["used"],
            expected_usage,
            "{key:?}"
        );
    }
    run_key_command(&nginx, "ban --for 1m", b"s3cret \n").assert_fatal_error("white space");
    run_key_command(&nginx, "override --limit +5000 --for 1d", b"a").assert_fatal_error("credit");
    run_key_command(&nginx, "reset", b"\n").assert_fatal_error("there is no key");
    run_key_command(&nginx, "reset", b"s3cret\nother\n").assert_fatal_error("several lines");
    run_key_command(&nginx, "reset", &[b'a'; 20_000]).assert_fatal_error("over 15 KiB");
    run_key_command(&nginx, "reset --key-file s3cret", b"")
        .assert_fatal_error("cannot read the key file");
    run_key_command(&nginx, "reset --token-file -", b"a").assert_fatal_error("cannot both");
    run_key_command(&nginx, "ban --for soon", b"a").assert_fatal_error("for");
}

#[test]
fn reads_the_token_from_a_file() {
    let nginx = Config::new(
        "origin_limit_zone $arg_key zone=api:1m quota=3r/h;
         server { listen @ADDR2@; location /status { origin_limit_api write=on token_file=@DIR@/token; } }",
    )
    .file("token", "s3cret-0123456789abcdef\n")
    .file("saved on Windows", "\u{feff}s3cret-0123456789abcdef\r\n")
    .file("wrong", "s3cret-wrong")
    .start();
    let reset_with_token = |name: &str| {
        let path = nginx.directory().join(name);
        run_command(
            &[
                "reset",
                &format_api_url(&nginx),
                "--zone",
                "api",
                "--token-file",
                path.to_str().unwrap(),
            ],
            b"a",
        )
    };
    run_key_command(&nginx, "reset", b"a").assert_fatal_error("--token-file");
    reset_with_token("wrong").assert_fatal_error("is wrong");
    assert_eq!(reset_with_token("saved on Windows").exit_code, 0);
}

#[test]
fn write_without_response_reports_an_unknown_outcome() {
    let run_ban =
        |url: String| run_command(&["ban", &url, "--zone", "api", "--for", "1m"], b"s3cret");
    let backend = Backend::start(|_| BackendResponse::close_connection());
    run_ban(format!("http://{}/", backend.addr())).assert_fatal_error("outcome is unknown");
    let closed_port = Port::reserve();
    let refused_output = run_ban(format!("http://user:s3cret@{}/", closed_port.addr()));
    assert!(
        refused_output.exit_code == 2 && !refused_output.stderr.contains("unknown"),
        "{refused_output:?}"
    );
    let non_api_backend = Backend::start_ok();
    run_ban(format!("http://{}/", non_api_backend.addr())).assert_fatal_error("check the URL");
}

#[test]
fn top_sums_keys_across_nodes_and_escapes_labels() {
    let redis = Redis::start();
    let http = format!(
        "origin_limit_redis main {} timeout=5s;
         origin_limit_zone $origin_limit_addr zone=edge:1m quota=99r/m;",
        redis.url()
    );
    let config = build_custom_site_config(
        &http,
        "quota=1r/h redis=main label=$http_x_name",
        "location /edge { origin_limit zone=edge; empty_gif; }",
    );
    let nodes = [(); 2].map(|()| config.clone().start());
    let label = "\x1b[2J\u{9b}\u{202e}é";
    for nginx in &nodes {
        nginx.collect_statuses(&Request::get("/?key=s3cret").header("X-Name", label), 5);
        nginx.collect_statuses(&Request::get("/edge"), 9);
    }
    send_requests(&nodes[0], "s3cret2", 2);
    let (urls, closed_port) = (nodes.each_ref().map(format_api_url), Port::reserve());

    let output = run_command(&["top", &urls[0], &urls[1], "--json"], b"");
    let top = output.json();
    let id = call_api(&nodes[0], "lookup", json!({"key": SECRET}))["id"].take();
    let top_entry = &top["refused"][0];
    assert_eq!(
        [&top_entry["id"], &top_entry["label"]],
        [&id, &json!(label)]
    );
    let get_rate = |row: &Value| row["per_second"].as_f64().unwrap();
    assert!(
        (get_rate(top_entry) - get_rate(&top_entry["nodes"][0]) - get_rate(&top_entry["nodes"][1]))
            .abs()
            < 1e-9
    );
    assert_eq!(top["refused"].as_array().unwrap().len(), 2);
    let address = &top["admitted"][0];
    assert!(
        address["label"] == "127.0.0.1"
            && address["id"].is_null()
            && address["nodes"][1]["id"].is_string()
    );

    let unreachable_url = format!("http://{}/", closed_port.addr());
    let text_output = run_command(&["top", &urls[0], &unreachable_url, "--zone", "api"], b"");
    assert!(
        text_output.exit_code == 1
            && text_output.stdout.contains("Left out")
            && !text_output.stdout.contains("edge"),
        "{text_output:?}"
    );
    assert!(
        text_output.stdout.contains(r"\u001b[2J\u009b\u202eé"),
        "{text_output:?}"
    );
    assert!(!(output.stdout + &text_output.stdout).contains(['\x1b', '\u{9b}', '\u{202e}']));
    run_command(&["top", &unreachable_url], b"").assert_fatal_error("no answer");
    run_command(&["top", &urls[0], "--zone", "typo"], b"").assert_fatal_error("no such zone");
}
