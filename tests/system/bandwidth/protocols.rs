//! Each protocol and each source of a body is paced, unchanged, and free of timeouts.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::process::Command;
use std::thread;
use std::time::Instant;

use serde_json::json;
use testbed::{
    Backend, BackendResponse, Certificates, Nginx, Port, Request, http3, run_concurrently,
    wait_until,
};

use super::{assert_within_bandwidth, build_config};
use crate::bans::call_api;

const BYTES_PER_SECOND: u64 = 300 << 10;
const BODY_SIZE: usize = 200_000;
const SOURCES: [&str; 9] = [
    "sendfile",
    "read",
    "threads",
    "limit_rate",
    "gzip",
    "redirect",
    "buffered",
    "unbuffered",
    "cached",
];
const UPLOAD_LOCATIONS: [&str; 2] = ["buffered", "unbuffered"];

/// A curl option, a scheme and a listener.
type Protocol = (&'static str, &'static str, fn(&TestSite) -> u16);
const PROTOCOLS: [Protocol; 3] = [
    ("--http1.1", "http", |site| site.nginx.addr().port()),
    ("--http1.1", "https", |site| site.nginx.addr3().port()),
    ("--http2", "https", |site| site.nginx.addr3().port()),
];

struct TestSite {
    nginx: Nginx,
    backend: Backend,
    body: Vec<u8>,
}

impl TestSite {
    fn start(has_http3: bool, directives: &str) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let body = Vec::from_iter((0..BODY_SIZE).map(|_| random.u8(..)));
        let response_body = body.clone();
        let backend = Backend::start(move |request| match request.body.is_empty() {
            true => BackendResponse::ok().body(response_body.clone()),
            false => BackendResponse::ok(),
        });
        let certificates = Certificates::generate();
        let tls = match has_http3 {
            true => http3::format_listen_directives(&certificates),
            false => "ssl_certificate @CERT@; ssl_certificate_key @KEY@;".to_owned(),
        };
        let server = format!(
            "listen @ADDR3@ ssl http2; {tls} {directives}
             origin_limit zone=api direction=upload;
             location /sendfile   {{ try_files /body =404; }}
             location /read       {{ try_files /body =404; sendfile off; }}
             location /threads    {{ try_files /body =404; aio threads; }}
             location /limit_rate {{ try_files /body =404; limit_rate 1m; }}
             location /gzip       {{ try_files /body =404; gzip on; gzip_types *; }}
             location /redirect   {{ try_files /missing /sendfile?$args; }}
             location /unlimited  {{ try_files /body =404; origin_limit off; }}
             location /buffered   {{ proxy_pass http://@BACKEND@; }}
             location /cached     {{ proxy_pass http://@BACKEND@; proxy_cache cache; proxy_cache_key all; proxy_cache_valid 1h; }}
             location /unbuffered {{ proxy_pass http://@BACKEND@; proxy_buffering off; proxy_request_buffering off; }}"
        );
        let http = "proxy_cache_path @DIR@/cache keys_zone=cache:1m;";
        let nginx = build_config(http, "bandwidth=300k", &server)
            .set("BACKEND", backend.addr())
            .set("CERT", certificates.cert.display())
            .set("KEY", certificates.key.display())
            .file("html/body", body.clone())
            .start();
        Self {
            nginx,
            backend,
            body,
        }
    }

    fn get_body_path(&self) -> String {
        self.nginx
            .directory()
            .join("html/body")
            .display()
            .to_string()
    }

    fn run_curl(
        &self,
        (option, scheme, get_port): Protocol,
        target: &str,
        more: &[&str],
    ) -> Vec<u8> {
        let mut curl = Command::new("curl");
        curl.args([
            "--disable",
            "-sSfk",
            "--compressed",
            "--noproxy",
            "*",
            "-m30",
            option,
        ]);
        let url = format!("{scheme}://127.0.0.1:{}{target}", get_port(self));
        let output = curl.args(more).arg(url).output().unwrap();
        assert!(output.status.success(), "{curl:?}: {output:?}");
        output.stdout
    }

    /// Runs each download and each upload over each protocol concurrently, with a key of its own.
    fn run_transfers(&self, sources: &[&str], prepare_key: impl Fn(&str) + Sync) {
        let upload_argument = format!("@{}", self.get_body_path());
        let path_count = sources.len() + UPLOAD_LOCATIONS.len();
        run_concurrently(PROTOCOLS.len() * path_count, |index| {
            let (protocol, path_index) = (PROTOCOLS[index / path_count], index % path_count);
            let path = sources
                .iter()
                .chain(&UPLOAD_LOCATIONS)
                .nth(path_index)
                .unwrap();
            prepare_key(&index.to_string());
            let (target, start) = (format!("/{path}?key={index}"), Instant::now());
            let case = format!("{target} {} {}", protocol.0, protocol.1);
            if path_index < sources.len() {
                assert!(self.run_curl(protocol, &target, &[]) == self.body, "{case}");
            } else {
                self.run_curl(protocol, &target, &["--data-binary", &upload_argument]);
            }
            assert_within_bandwidth(BODY_SIZE as u64, BYTES_PER_SECOND, start, &case);
        });
        assert_eq!(
            self.count_uploads(),
            PROTOCOLS.len() * UPLOAD_LOCATIONS.len()
        );
    }

    fn count_uploads(&self) -> usize {
        let requests = self.backend.get_received_requests();
        requests
            .iter()
            .filter(|request| request.body == self.body)
            .count()
    }

    /// Reduces `key` to one byte a second, for `seconds`.
    fn pause_key(&self, key: &str, seconds: u64) {
        let query = json!({"key": key, "limit": 1, "for": format!("{seconds}s")});
        call_api(&self.nginx, "override", query);
    }
}

#[test]
fn bodies_are_paced_and_unchanged_over_http1_and_http2() {
    let site = TestSite::start(false, "");
    assert!(site.nginx.get("/cached").body == site.body);
    site.run_transfers(&SOURCES, |_| {});
}

#[test]
fn waiting_for_credit_triggers_no_timeout() {
    let site = TestSite::start(false, "send_timeout 900ms; client_body_timeout 900ms;");
    site.run_transfers(&["sendfile", "buffered", "unbuffered"], |key| {
        site.pause_key(key, 2);
    });
}

#[test]
fn stalled_client_still_times_out() {
    let server = "listen @ADDR3@ sndbuf=4k; send_timeout 200ms; location /stream { proxy_buffering off; proxy_pass http://@ADDR@/large; }";
    let nginx = super::start_with_large_file(build_config("", "bandwidth=10m", server));
    let _connections = ["/large?key=a", "/stream?key=b"].map(|target| {
        let mut connection = testbed::Connection::open(nginx.addr3());
        connection.write(&Request::get(target));
        connection
    });
    for target in ["/large?key=a", "/stream?key=b"] {
        let has_target = |line: &String| line.contains(target);
        wait_until(target, || {
            nginx
                .find_log_lines("client timed out")
                .iter()
                .any(has_target)
        });
    }
}

/// The streams of one connection, in the order in which they must end.
const STREAM_TARGETS: [&str; 3] = ["/unlimited?key=a", "/sendfile?key=b", "/sendfile?key=a"];

/// Stalls the key `a` until the other streams have ended. `send` requests all streams at once.
fn check_stream_independence(has_http3: bool, send: impl Fn(&TestSite) + Sync) {
    let site = TestSite::start(has_http3, "access_log logs/streams.log;");
    site.pause_key("a", 60);
    let get_log = || site.nginx.read_file("logs/streams.log");
    thread::scope(|scope| {
        let start = Instant::now();
        scope.spawn(|| send(&site));
        wait_until("the other streams", || get_log().lines().count() >= 2);
        assert_within_bandwidth(BODY_SIZE as u64, BYTES_PER_SECOND, start, "key b");
        assert!(!get_log().contains(STREAM_TARGETS[2]));
        call_api(&site.nginx, "override", json!({"key": "a", "limit": null}));
    });
    wait_until("the last stream", || get_log().lines().count() == 3);
    let log = get_log();
    assert_eq!(
        log.matches(&format!(" 200 {BODY_SIZE} ")).count(),
        3,
        "{log}"
    );
}

#[test]
fn http2_streams_of_one_connection_are_paced_separately() {
    check_stream_independence(false, |site| {
        let urls = STREAM_TARGETS.map(|target| format!("https://{}{target}", site.nginx.addr3()));
        let mut nghttp = Command::new("nghttp");
        let output = nghttp.args(["--timeout=30"]).args(urls).output().unwrap();
        assert_eq!(output.stdout.len(), 3 * BODY_SIZE);
    });
}

#[testbed::requires(http3)]
#[test]
fn http3_streams_of_one_connection_are_paced_separately() {
    check_stream_independence(true, |site| drop(http3::get(&site.nginx, &STREAM_TARGETS)));
}

#[testbed::requires(http3)]
#[test]
fn bodies_are_paced_and_unchanged_over_http3_without_timeouts() {
    let site = TestSite::start(true, "send_timeout 900ms; client_body_timeout 900ms;");
    let paths = ["sendfile", "buffered", "unbuffered"]
        .iter()
        .chain(&UPLOAD_LOCATIONS);
    let paths = Vec::from_iter(paths);
    run_concurrently(2 * paths.len(), |index| {
        if index >= paths.len() {
            site.pause_key(&index.to_string(), 2);
        }
        let (path, is_upload) = (paths[index % paths.len()], index % paths.len() >= 3);
        let (target, start) = (format!("/{path}/{index}?key={index}"), Instant::now());
        let options = match is_upload {
            true => [
                "--http-method=POST".to_owned(),
                format!("--data={}", site.get_body_path()),
            ],
            false => [
                "--http-method=GET".to_owned(),
                format!("--download={}", site.nginx.directory().display()),
            ],
        };
        let options = options.each_ref().map(String::as_str);
        assert_eq!(
            http3::send_with_options(&site.nginx, &[&target], &options)[0].status,
            200
        );
        assert_within_bandwidth(BODY_SIZE as u64, BYTES_PER_SECOND, start, &target);
        let output_path = site.nginx.directory().join(format!("{index}?key={index}"));
        assert!(
            is_upload || std::fs::read(output_path).unwrap() == site.body,
            "{target}"
        );
    });
    assert_eq!(site.count_uploads(), 2 * UPLOAD_LOCATIONS.len());
}

#[test]
fn upgraded_connection_is_paced_in_each_direction() {
    for direction in ["download", "upload"] {
        let port = Port::reserve();
        let listener = TcpListener::bind(port.addr()).unwrap();
        let server = format!(
            "location / {{
                 origin_limit off;
                 origin_limit zone=api direction={direction};
                 proxy_pass http://{};
                 proxy_http_version 1.1;
                 proxy_set_header Upgrade $http_upgrade;
                 proxy_set_header Connection upgrade;
             }}",
            port.addr()
        );
        let nginx = build_config("", "bandwidth=300k", &server).start();
        let (mut client, start) = (nginx.connect(), Instant::now());
        client.write(&Request::get("/?key=a").header("Upgrade", "echo"));
        let mut backend = listener.accept().unwrap().0;
        assert!(backend.read(&mut [0; 4096]).unwrap() > 0);
        (backend.write_all(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: echo\r\n\r\n")).unwrap();
        assert_eq!(client.read().status, 101);

        let message = Vec::from_iter((0..BODY_SIZE).map(|index| (index % 251) as u8));
        let (mut writer, mut echo) = (
            client.stream().get_ref().try_clone().unwrap(),
            vec![0; BODY_SIZE],
        );
        thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &backend, &mut &backend));
            scope.spawn(|| writer.write_all(&message).unwrap());
            let result = client.stream().read_exact(&mut echo);
            backend.shutdown(Shutdown::Both).unwrap();
            result.unwrap();
        });
        assert!(echo == message);
        assert_within_bandwidth(BODY_SIZE as u64, BYTES_PER_SECOND, start, direction);
    }
}

#[test]
fn keepalive_connection_is_unpaced_after_a_paced_request() {
    let site = TestSite::start(false, "");
    let mut connection = site.nginx.connect();
    let requests = ["/buffered?key=a", "/sendfile?key=a"].map(Request::get);
    for response in connection.send_pipelined(&requests) {
        assert!(response.body == site.body);
    }
    site.pause_key("a", 60);
    assert!(connection.send(&Request::get("/unlimited?key=a")).body == site.body);
}
