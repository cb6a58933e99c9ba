//! A request holds a slot while it is in flight, and releases it on every exit path.

use std::time::Instant;

use testbed::{Backend, Connection, Latch, http2, run_concurrently, wait_until};

use super::*;

struct TwoSlotFixture {
    nginx: Nginx,
    backend: Backend,
    latch: Latch,
}

impl TwoSlotFixture {
    fn start(tier: &str, workers: usize) -> Self {
        let (backend, latch) = Backend::start_blocking();
        let nginx = build_server_config(
            "origin_limit_zone key$arg_key zone=slots:@SIZE@ concurrency=2 tier=@TIER@;
             origin_limit_zone all zone=exhausted:1m quota=1r/d tier=@TIER@;",
            "origin_limit zone=slots;
             location / { proxy_pass http://@BACKEND@; }
             location /timeout { proxy_read_timeout 20ms; proxy_pass http://@BACKEND@; }
             location /denied { deny all; }
             location /exhausted { origin_limit zone=exhausted; empty_gif; }
             location /redirected { try_files /none /; }",
        )
        .set("BACKEND", backend.addr())
        .set("SIZE", "1m")
        .set("TIER", tier)
        .workers(workers)
        .start();
        Self {
            nginx,
            backend,
            latch,
        }
    }

    /// Sends a request that the backend blocks, and retries until it acquires a slot.
    fn acquire_slot(&self) -> Connection {
        wait_for("a free slot", || {
            let (fetch_count, rejection_count) =
                (self.backend.request_count(), self.count_rejections());
            let mut connection = self.nginx.connect();
            connection.write(&Request::get("/hold"));
            wait_until("an admission or a rejection", || {
                self.backend.request_count() > fetch_count
                    || self.count_rejections() > rejection_count
            });
            (self.backend.request_count() > fetch_count).then_some(connection)
        })
    }

    fn count_rejections(&self) -> usize {
        self.nginx.find_log_lines("by zone \"slots\"").len()
    }

    /// Acquires 2 slots and asserts that a third request gets 429.
    fn acquire_both_slots(&self) -> [Connection; 2] {
        let slot_holders = [self.acquire_slot(), self.acquire_slot()];
        assert_eq!(self.nginx.get("/").status, 429);
        slot_holders
    }
}

#[test]
fn limits_concurrent_requests_per_key() {
    let fixture = TwoSlotFixture::start("edge", 4);
    let mut slot_holders = fixture.acquire_both_slots();
    assert!(
        fixture
            .nginx
            .get("/")
            .parse_integer_header(RETRY_AFTER_HEADER)
            >= 1
    );
    assert_eq!(fixture.nginx.get("/?key=other").status, 200);
    fixture.latch.open();
    assert!(
        slot_holders
            .iter_mut()
            .all(|connection| connection.read().status == 200)
    );
    // The connections are still open: a slot is released at the end of its request.
    wait_until("a free slot", || fixture.nginx.get("/").status == 200);
}

#[test]
fn releases_slots_after_timeout_denial_rejection_and_abort() {
    for tier in ["edge", "origin"] {
        let fixture = TwoSlotFixture::start(tier, 1);
        fixture.nginx.get("/exhausted");
        for (target, expected_status) in [
            ("/timeout/hold", 504),
            ("/denied", 403),
            ("/exhausted", 429),
            ("/redirected", 200),
        ] {
            assert_eq!(
                collect_statuses(&fixture.nginx, target, 3),
                [expected_status; 3],
                "{tier} {target}"
            );
            assert_eq!(
                http2::send(fixture.nginx.addr2(), &Request::get(target)).status,
                expected_status
            );
        }
        wait_until("the timed-out fetches", || {
            fixture.backend.in_flight_count() == 4
        });
        let [reset_connection, closed_connection] = fixture.acquire_both_slots();
        reset_connection.abort();
        drop(closed_connection);
        fixture.acquire_both_slots();
    }
}

#[test]
fn never_exceeds_concurrency_across_workers() {
    let backend = Backend::start(|_| {
        std::thread::sleep(from_millis(2));
        testbed::BackendResponse::ok()
    });
    let nginx = Config::new(
        "origin_limit_zone all zone=z:1m concurrency=3;
         server {
             listen @ADDR@ reuseport;
             location / { origin_limit zone=z; proxy_pass http://@BACKEND@; }
         }",
    )
    .set("BACKEND", backend.addr())
    .workers(4)
    .start();
    wait_until("all slots to be in use", || {
        run_concurrently(16, |_| count_admitted(&nginx, "/", 40));
        backend.peak_in_flight() >= 3
    });
    assert_eq!(backend.peak_in_flight(), 3);
}

#[test]
fn reclaims_slots_of_killed_worker() {
    let fixture = TwoSlotFixture::start("edge", 1);
    for _ in 0..3 {
        let _slot_holders = fixture.acquire_both_slots();
        fixture.nginx.kill_worker(fixture.nginx.worker_pids()[0]);
        let respawn_time = Instant::now();
        // Only the rejection of a request sent after the deadline fails the test, so CPU load
        // cannot.
        wait_until("a free slot", || {
            let is_past_deadline = respawn_time.elapsed() > from_secs(2);
            let is_slot_free = fixture.nginx.get("/").status == 200;
            assert!(
                is_slot_free || !is_past_deadline,
                "the slots are still taken after 2 s"
            );
            is_slot_free
        });
    }
}

#[test]
fn counts_slots_of_old_worker_until_request_ends_or_worker_is_killed() {
    for (size, is_killed) in [("1m", false), ("1m", true), ("2m", false), ("2m", true)] {
        let mut fixture = TwoSlotFixture::start("edge", 1);
        let (mut slot_holders, old_worker) =
            (fixture.acquire_both_slots(), fixture.nginx.worker_pids()[0]);
        fixture.nginx.set("SIZE", size).reload();
        assert_eq!(fixture.nginx.get("/").status, 429, "{size}");
        if is_killed {
            fixture.nginx.kill_worker(old_worker);
        } else {
            fixture.latch.open();
            assert!(
                slot_holders
                    .iter_mut()
                    .all(|connection| connection.read().status == 200)
            );
            fixture.latch.close();
        }
        fixture.acquire_both_slots();
    }
}
