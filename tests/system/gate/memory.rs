//! Runs every exit path of a parked request under valgrind.

use testbed::redis::Redis;
use testbed::{Backend, BackendResponse, Latch, Request, wait_until};

use super::fleet::format_shared_zone;
use super::protocols::enqueue_and_reset_stream;
use super::{
    build_gate_config, enqueue_request, get_outcome, send_held_request, wait_for_access_log,
};

#[test]
fn accesses_no_freed_memory_on_any_queue_exit_path() {
    let redis = Redis::start();
    let latch = Latch::default();
    let backend_latch = latch.clone();
    let backend = Backend::start(move |request| {
        if request.target == "/hold" {
            backend_latch.wait();
        }
        BackendResponse::ok()
            .header("Cache-Control", "max-age=1")
            .header("X-Load", "0.1")
    });
    let gate = "origin_limit zone=slot; origin_limit_queue 2 timeout=1m;
                origin_limit_stale 1h; origin_limit_adaptive zone=slot load_header=X-Load;";
    let upstream_blocks = format!(
        "upstream short_timeout {{
             server {0}; origin_limit zone=slot; origin_limit_queue 1 timeout=100ms;
         }}
         upstream shared {{ server {0}; origin_limit zone=budget; }} {1}",
        backend.addr(),
        format_shared_zone(&redis.url(), "quota=9r/h")
    );
    let server = "location /paged { error_page 503 /page.html; proxy_pass http://origin; }
                  location /page.html {}
                  location /shared { proxy_pass http://shared; }
                  location /short_timeout { proxy_pass http://short_timeout; }
                  location /updated {
                      proxy_pass http://origin; proxy_cache cache;
                      proxy_cache_use_stale updating; proxy_cache_background_update on;
                  }";
    let mut nginx = build_gate_config(backend.addr(), gate, server)
        .set("HTTP", upstream_blocks)
        .file("html/page.html", "error page")
        .workers(1)
        .main("worker_shutdown_timeout 100ms;")
        // In a debug build of nginx, the debug log dereferences the `data` pointer of every event.
        .main("error_log logs/debug.log debug;")
        .wrapper("valgrind -q")
        .start();
    // valgrind reserves file descriptors, so `setrlimit` fails.
    nginx.allow_log_message("setrlimit");
    nginx.get("/updated");
    nginx.get("/cached/old");
    assert_eq!(nginx.get("/shared").status, 200);
    redis.suspend();
    let mut pending_client = nginx.connect();
    pending_client.write(&Request::get("/shared/aborted"));
    // The single worker has read `/shared/aborted` once it has responded to this later request.
    nginx.get("/page.html");
    pending_client.abort();
    assert!(wait_for_access_log(&nginx, "/shared/aborted").starts_with("499"));
    redis.resume();

    let mut slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));

    enqueue_request(&nginx, &Request::get("/aborted")).abort();
    wait_for_access_log(&nginx, "/aborted");
    let _connection = enqueue_and_reset_stream(&nginx);
    wait_for_access_log(&nginx, "/cached");
    wait_until("a stale response", || {
        get_outcome(&nginx.get("/cached/old")).1 == "stale"
    });
    assert_eq!(nginx.get("/updated").header("X-Cache"), Some("STALE"));

    assert_eq!(nginx.get("/short_timeout").status, 503);

    let mut waiters =
        ["/a", "/b"].map(|path| enqueue_request(&nginx, &Request::post(path, "data")));
    assert_eq!(nginx.get("/").status, 503);
    assert_eq!(nginx.get("/paged").text(), "error page");
    latch.open();
    assert_eq!(slot_holder.read().status, 200);
    assert!(waiters.iter_mut().all(|waiter| waiter.read().status == 200));

    latch.close();
    let _slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
    let _terminated_waiter = enqueue_request(&nginx, &Request::get("/"));
    nginx.quit();
}
