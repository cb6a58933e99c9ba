//! The official OpenAI and Anthropic SDKs as clients.

use std::io::{BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use testbed::project_root;

use super::*;

/// A Python process that runs `sdk_client.py`. It exits when dropped.
struct SdkClient {
    process: Child,
    results: BufReader<ChildStdout>,
}

impl SdkClient {
    fn start() -> Self {
        let mut process = Command::new(project_root().join("build/sdk/bin/python"))
            .arg(project_root().join("testbed/src/sdk_client.py"))
            .env("no_proxy", "*")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("failed to run build/sdk/bin/python, which `make sdk` installs");
        let results = BufReader::new(process.stdout.take().unwrap());
        Self { process, results }
    }

    fn send_call(&mut self, call: &Value) -> Value {
        writeln!(self.process.stdin.as_mut().unwrap(), "{call}").unwrap();
        let mut line = String::new();
        self.results.read_line(&mut line).unwrap();
        serde_json::from_str(&line).expect("the SDK client has failed")
    }
}

impl Drop for SdkClient {
    fn drop(&mut self) {
        // `wait` closes the child's stdin, and the child exits on end of file.
        let _ = self.process.wait();
    }
}

#[test]
fn sdks_handle_streams_disconnects_cutoffs_and_refusals() {
    let (server, mut client) = (ModelServer::start(), SdkClient::start());
    let directives = "origin_limit zone=z meter=tokens cutoff; origin_limit zone=second;";
    let nginx = add_http_directives(
        build_config(
            &server,
            None,
            "quota=$http_x_plan default=2000 window=1d empty_key=reject",
            directives,
        ),
        "origin_limit_zone $http_x_paced zone=second:1m quota=1r/s tier=origin;",
    )
    .start();
    for api in ["completions", "responses", "messages"] {
        let mut call = |headers: Value, disconnect_after: Option<u64>| {
            client.send_call(&json!({
                "url": nginx.url(""), "api": api, "key": "secret", "headers": headers,
                "disconnect_after": disconnect_after,
            }))
        };
        let [complete, aborted, cut, banned] =
            ["complete", "aborted", "cut", "banned"].map(|name| format!("{api}-{name}"));

        assert_eq!(
            call(json!({"X-Key": complete}), None),
            json!({"delta_count": 20})
        );
        wait_for_usage(&nginx, &complete, 120);

        let result = call(json!({"X-Key": aborted, "X-Pause-After": "10"}), Some(10));
        assert_eq!(result, json!({"delta_count": 10}));
        // The estimate for the prompt is 9 tokens. Anthropic's first event reports 100 and 1.
        wait_for_usage(&nginx, &aborted, if api == "messages" { 111 } else { 19 });

        let result = call(
            json!({"X-Key": cut, "X-Output-Tokens": "5000", "X-Token": "x".repeat(40)}),
            None,
        );
        assert!(
            (190..=200).contains(&result["delta_count"].as_u64().unwrap()),
            "{result}"
        );
        assert!(
            result["body"].to_string().contains("zone z: over_limit"),
            "{result}"
        );

        call_api(
            &nginx,
            json!({"action": "ban", "zone": "z", "key": banned, "for": "10m"}),
        );
        // With a retry, the SDK would sleep for longer than the test's timeout.
        for (headers, exception, reason) in [
            (json!({"X-Key": cut}), "RateLimitError", "over_limit"),
            (json!({"X-Key": banned}), "RateLimitError", "banned"),
            (
                json!({"X-Key": "none", "X-Plan": "0"}),
                "RateLimitError",
                "exceeds_limit",
            ),
            (json!({}), "PermissionDeniedError", "missing_key"),
        ] {
            let result = call(headers, None);
            assert_eq!(result["exception"], exception, "{result}");
            let code = if api == "messages" {
                &result["body"]["error"]["reason"]
            } else {
                &result["code"]
            };
            assert!(code == reason && result["type"].is_string(), "{result}");
        }

        // The SDK waits for a short refusal, and retries.
        for _ in 0..2 {
            assert_eq!(
                call(json!({"X-Key": complete, "X-Paced": api}), None)["delta_count"],
                20
            );
        }
    }
}
