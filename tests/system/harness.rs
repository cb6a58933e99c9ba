//! Tests of the testbed's process control, clients and crash detection.

use testbed::process::{self, Signal, is_running};
use testbed::{Backend, Certificates, Config, Connection, Request, http2, wait_until};

fn build_config_without_module(locations: &str) -> Config {
    let server = format!("server {{ listen @ADDR@; listen @ADDR2@ http2; {locations} }}");
    Config::new(server).without_module()
}

#[test]
#[should_panic(expected = "exited on signal 9")]
fn unexpected_worker_crash_fails_the_test() {
    let nginx = build_config_without_module("").start();
    process::send_signal(nginx.worker_pids()[0], Signal::SIGKILL);
    nginx.wait_for_log("exited on signal");
}

#[test]
fn tracks_processes_across_reloads_upgrades_and_kills() {
    let mut nginx = build_config_without_module("return 200 @TEXT@;")
        .set("TEXT", "first")
        .workers(3)
        .start();
    nginx.set("TEXT", "second").reload();
    assert_eq!(nginx.get("/").text(), "second");
    assert!(nginx.set("TEXT", "too many").try_reload().is_err());
    assert!(!nginx.check().ok);

    nginx.set("TEXT", "third").start_upgrade();
    nginx.finish_upgrade();
    nginx.kill_worker(nginx.worker_pids()[0]);
    assert_eq!(nginx.get("/").text(), "third");

    nginx.kill();
    assert!(Connection::try_open(nginx.addr()).is_err());
    nginx.restart();
    let workers = nginx.worker_pids();
    drop(nginx);
    assert!(!workers.into_iter().any(is_running));
}

#[test]
fn clients_and_backends_interoperate_with_nginx() {
    let (backend, latch) = Backend::start_blocking();
    let certificates = Certificates::generate();
    let nginx = build_config_without_module(
        "listen @ADDR3@ ssl; ssl_certificate @CERT@; ssl_certificate_key @KEY@;
         location /address { add_header X a; add_header X b; return 200 $remote_addr; }
         location /tls {
             proxy_pass https://@ADDR3@/address; proxy_ssl_name localhost;
             proxy_ssl_verify on; proxy_ssl_trusted_certificate @CA@;
         }
         location / { proxy_pass http://@BACKEND@; }",
    )
    .set("BACKEND", backend.addr())
    .set("CA", certificates.ca.display())
    .set("CERT", certificates.cert.display())
    .set("KEY", certificates.key.display())
    .start();

    let requests = [
        Request::new("HEAD", "/"),
        Request::post("/", "data"),
        Request::get("/address"),
    ];
    let responses = Connection::open_from([127, 0, 0, 9], nginx.addr()).send_pipelined(&requests);
    assert_eq!(
        responses.iter().map(|r| r.text()).collect::<Vec<_>>(),
        ["", "ok", "127.0.0.9"]
    );
    assert_eq!(responses[2].headers.get_all("x"), ["a", "b"]);
    assert_eq!(backend.get_received_requests()[1].body, b"data");
    assert_eq!(nginx.get("/tls").status, 200);
    assert_eq!(http2::send(nginx.addr2(), &requests[2]).text(), "127.0.0.1");
    assert_eq!(
        http2::collect_statuses(nginx.addr2(), &requests[2], 3),
        [200; 3]
    );

    let mut aborted_connection = nginx.connect();
    aborted_connection.write(&Request::get("/hold"));
    wait_until("the request to arrive", || backend.in_flight_count() == 1);
    aborted_connection.abort();
    nginx.wait_for_log("client prematurely closed");
    latch.open();
}
