//! Loads the examples in `nginx-conf/` with a test's reserved ports.

use std::fs;
use std::net::SocketAddr;

use super::{Config, project_root};

impl Config {
    /// Loads the example `name`, replacing its addresses and paths with those of the test. An
    /// example in `stream/` is the contents of a `stream` block.
    ///
    /// | In the example | Becomes |
    /// | --- | --- |
    /// | `127.0.0.1:8080`, `127.0.0.1:8081` | `@ADDR@`, `@ADDR2@` |
    /// | `127.0.0.1:9000`, `127.0.0.1:9001` | `backend` |
    /// | a `redis://` or `rediss://` URL | `@REDIS@`: a closed port, unless [`set`](Self::set) |
    /// | `/var/lib/nginx`, `/var/log/nginx` | `@DIR@` |
    pub fn from_example(name: &str, backend: SocketAddr) -> Self {
        let path = project_root().join("nginx-conf").join(name);
        let text = fs::read_to_string(path).expect("failed to read the example");
        let mut block = String::new();
        for line in text
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'))
        {
            block.extend(
                line.split_inclusive([' ', ';'])
                    .map(substitute_placeholders),
            );
            block.push('\n');
        }
        match name.starts_with("stream/") {
            true => Self::new("").stream(&block),
            false => Self::new(block),
        }
        .set("REDIS", "redis://127.0.0.1:@PORT3@")
        .set("BACKEND", backend)
    }
}

/// `token` includes its trailing space or semicolon.
fn substitute_placeholders(token: &str) -> String {
    if token.starts_with("redis://") || token.starts_with("rediss://") {
        return format!("@REDIS@{}", if token.ends_with(';') { ";" } else { " " });
    }
    let token = token
        .replace("127.0.0.1:8080", "@ADDR@")
        .replace("127.0.0.1:8081", "@ADDR2@")
        .replace("127.0.0.1:9000", "@BACKEND@")
        .replace("127.0.0.1:9001", "@BACKEND@")
        .replace("/var/lib/nginx", "@DIR@")
        .replace("/var/log/nginx", "@DIR@");
    assert!(
        !token.contains("127.0.0.1:"),
        "{token} contains a loopback address that has no placeholder"
    );
    token
}
