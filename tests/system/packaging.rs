//! The configurations of the Compose and Kubernetes examples, on loopback.

use std::fs;

use testbed::redis::Redis;
use testbed::{Backend, Config, Connection, Nginx, Request, project_root};

const TOKEN: &str = "0123456789abcdef0123456789abcdef";

fn start_node(example: &str, redis: &Redis, backend: &Backend) -> Nginx {
    let file_contents = fs::read_to_string(project_root().join("packaging").join(example)).unwrap();
    let http = match file_contents.split_once("\nhttp {") {
        Some((_, rest)) => rest.trim_end().strip_suffix('}').unwrap(),
        None => &file_contents,
    };
    // The testbed sets its own log, pid and temporary paths.
    let should_keep_line = |line: &&str| !line.contains(" /tmp/") && !line.contains(" /dev/");
    let http = Vec::from_iter(http.lines().filter(should_keep_line))
        .join("\n")
        .replace("listen 8080", "listen @ADDR@")
        .replace("listen 8081", "listen @ADDR2@")
        .replace(
            "redis://valkey:6379",
            &format!("{} timeout=20s", redis.url()),
        )
        .replace("backend:80", &backend.addr().to_string())
        .replace("/etc/origin-limit", "@DIR@");
    let config = Config::new(http).file("token", TOKEN);
    let check = config.clone().check();
    assert!(
        check.ok && !check.output.contains("[warn]"),
        "{}",
        check.output
    );
    config.start()
}

#[test]
fn example_nodes_share_a_quota_and_the_api_resets_it() {
    for (example, needs_token) in [
        ("compose/node.conf", false),
        ("kubernetes/nginx.conf", true),
    ] {
        let (redis, backend) = (Redis::start(), Backend::start_ok());
        let nodes = [1, 2].map(|_| start_node(example, &redis, &backend));
        let client_request = Request::get("/v1/").header("X-Api-Key", "alice");
        assert_eq!(
            nodes[0].collect_statuses(&client_request, 99),
            [200; 99],
            "{example}"
        );
        assert_eq!(
            nodes[1].collect_statuses(&client_request, 2),
            [200, 429],
            "{example}"
        );

        let get_api_status =
            |request: &Request| Connection::open(nodes[0].addr2()).send(request).status;
        let reset_request = Request::post(
            "/status",
            r#"{"action":"reset","zone":"api","key":"alice"}"#,
        )
        .header("Content-Type", "application/json");
        if needs_token {
            assert_eq!(get_api_status(&reset_request), 401);
            assert_eq!(nodes[0].get("/healthz").status, 204);
        }
        assert_eq!(
            get_api_status(&reset_request.header("Authorization", format!("Bearer {TOKEN}"))),
            200
        );
        assert_eq!(
            nodes[0]
                .send(&client_request)
                .parse_integer_header("X-RateLimit-Remaining"),
            99
        );
        assert_eq!(
            get_api_status(&Request::get("/metrics").header("Host", "192.0.2.1:8081")),
            200
        );
    }
}
