//! Disconnects, reloads and shutdowns while a request waits for Redis.

use std::io::{Read, Write};
use std::net::TcpStream;

use testbed::process::{Signal, is_running};
use testbed::redis::Redis;
use testbed::{Connection, Nginx, Request, http2, wait_until};

use super::nodes::{
    build_api_config, build_keyed_request, format_redis_with_long_timeout, get_source,
    wait_for_remaining, wait_for_source,
};

/// Starts a node with one worker, and pauses scripts in its Redis until `CLIENT UNPAUSE`.
fn start_with_paused_redis() -> (Redis, Nginx) {
    let redis = Redis::start();
    let nginx = build_api_config(&format_redis_with_long_timeout(&redis), "quota=10r/h").start();
    wait_for_source(&nginx, "redis");
    redis.run_command("CLIENT PAUSE 30000 WRITE");
    (redis, nginx)
}

/// Returns once the worker has read all earlier requests, and verifies that it is not blocked.
fn wait_for_worker(nginx: &Nginx) {
    for _ in 0..2 {
        assert_eq!(nginx.send(&Request::get("/")).status, 200);
    }
}

fn start_waiting_request(nginx: &Nginx) -> Connection {
    let mut client = nginx.connect();
    client.write(&build_keyed_request("a"));
    wait_for_worker(nginx);
    client
}

#[test]
fn refunds_disconnected_client() {
    let (redis, nginx) = start_with_paused_redis();
    let [aborted, closed, mut connected] = [(); 3].map(|()| start_waiting_request(&nginx));
    aborted.abort();
    drop(closed);
    wait_until("both to be noticed", || {
        nginx.find_log_lines("client prematurely closed").len() == 2
    });
    redis.run_command("CLIENT UNPAUSE");
    assert_eq!(connected.read().status, 200);
    wait_for_remaining(&nginx, "a", 9);
}

#[test]
fn refunds_reset_http2_stream() {
    let get = |stream| http2::encode_get_frame(stream, "/?key=a");
    let (redis, nginx) = start_with_paused_redis();
    let mut client = TcpStream::connect(nginx.addr2()).unwrap();
    let opening = [http2::encode_preface(), get(1), get(3)];
    client.write_all(&opening.concat()).unwrap();
    client.read_exact(&mut [0]).unwrap();
    wait_for_worker(&nginx);
    client.write_all(&http2::encode_reset_frame(1)).unwrap();
    nginx.wait_for_log("client canceled stream 1");

    redis.run_command("CLIENT UNPAUSE");
    wait_for_remaining(&nginx, "a", 9);
    let statuses = http2::collect_statuses(nginx.addr2(), &build_keyed_request("a"), 20);
    assert_eq!(statuses.iter().filter(|&&status| status == 200).count(), 9);
}

#[test]
fn completes_waiting_request_on_reload_and_graceful_shutdown() {
    for signal in [Signal::SIGHUP, Signal::SIGQUIT] {
        let (redis, nginx) = start_with_paused_redis();
        let (mut client, worker) = (start_waiting_request(&nginx), nginx.worker_pids()[0]);
        nginx.send_signal(signal);
        nginx.wait_for_log("gracefully shutting down");
        redis.run_command("CLIENT UNPAUSE");
        let response = client.read();
        assert_eq!((response.status, get_source(&response)), (200, "redis"));
        wait_until("the worker to exit", || !is_running(worker));
    }
}

#[test]
fn ends_wait_without_use_after_free() {
    let mut redis = Redis::start();
    let mut nginx = build_api_config(&format_redis_with_long_timeout(&redis), "quota=1000r/h")
        .wrapper("valgrind -q")
        .main("worker_shutdown_timeout 100ms;")
        .start();
    // valgrind keeps some descriptors for itself.
    nginx.allow_log_message("setrlimit");
    wait_for_source(&nginx, "redis");
    for restarts_redis in [false, true] {
        let start_request = |key: &str| {
            let mut client = nginx.connect();
            client.write(&build_keyed_request(format!("{key}{restarts_redis}")));
            wait_for_worker(&nginx);
            client
        };
        redis.run_command("CLIENT PAUSE 30000 WRITE");
        let [aborted_client, mut waiting_client] = ["a", "a"].map(start_request);
        aborted_client.abort();
        wait_for_worker(&nginx);
        if restarts_redis {
            redis.restart()
        } else {
            redis.run_command("CLIENT UNPAUSE")
        }
        assert_eq!(
            get_source(&waiting_client.read()),
            if restarts_redis { "fallback" } else { "redis" }
        );
    }
    wait_for_source(&nginx, "redis");
    redis.run_command("CLIENT PAUSE 30000 WRITE");
    let mut client = start_waiting_request(&nginx);
    nginx.quit();
    assert!(client.try_read().is_err());
}

#[test]
fn a_fast_shutdown_does_not_wait_for_redis() {
    let (_redis, mut nginx) = start_with_paused_redis();
    let mut client = start_waiting_request(&nginx);
    nginx.stop();
    assert!(client.try_read().is_err());
    assert_eq!(nginx.find_log_lines("exited with code 0").len(), 1);
}
