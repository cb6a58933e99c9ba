//! Limits in the `stream` block.

mod loading;
mod sharing;
mod tcp;
mod tls;
mod udp;

use std::io::{BufRead, Read, Write};
use std::net::SocketAddr;

use testbed::{Config, Connection, Nginx, wait_for};

/// A `stream` block with `declarations`, and a server on `@ADDR@` with `directives` that greets each
/// connection with `hello`. The API and the metrics are on `@ADDR2@`.
fn build_config(declarations: &str, directives: &str) -> Config {
    let server = format!("listen @ADDR@; return hello; {directives}");
    build_custom_config(declarations, &server)
}

fn build_custom_config(declarations: &str, server: &str) -> Config {
    Config::new(
        "server {
             listen @ADDR2@;
             location = /status  { origin_limit_api write=on; }
             location = /metrics { origin_limit_metrics; }
         }",
    )
    .stream(&format!(
        "log_format limits '$status $origin_limit_status $origin_limit_zone @LOGGED@';
         access_log logs/stream.log limits;
         {declarations}
         server {{ {server} }}"
    ))
    .set("LOGGED", "")
}

/// Returns what the server sends before it closes or resets the connection.
fn read_to_end(mut connection: Connection) -> String {
    let mut text = String::new();
    if let Err(error) = connection.stream().read_to_string(&mut text) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    text
}

fn is_admitted_from(source: [u8; 4], address: SocketAddr) -> bool {
    read_to_end(Connection::open_from(source, address)) == "hello"
}

/// Opens `attempt_count` connections sequentially, and counts those that receive the server's
/// banner.
fn count_admitted(nginx: &Nginx, attempt_count: usize) -> usize {
    let attempts = 0..attempt_count;
    (attempts.filter(|_| is_admitted_from([127, 0, 0, 1], nginx.addr()))).count()
}

/// Returns a connection that is proxied to an HTTP backend and stays open, or `None` if refused.
fn try_open_proxied(address: SocketAddr) -> Option<Connection> {
    let mut connection = Connection::open(address);
    let response = connection.try_send(&testbed::Request::get("/"));
    response.is_ok().then_some(connection)
}

fn write_bytes(connection: &mut Connection, bytes: &[u8]) {
    connection.stream().get_mut().write_all(bytes).unwrap();
}

/// Waits until the access log has `line_count` lines, and returns them.
fn wait_for_access_log(nginx: &Nginx, line_count: usize) -> Vec<String> {
    wait_for("the stream access log", || {
        let log = nginx.read_file("logs/stream.log");
        let lines = Vec::from_iter(
            log.as_bytes()
                .lines()
                .map(|line| line.unwrap().trim().to_owned()),
        );
        (lines.len() >= line_count).then_some(lines)
    })
}
