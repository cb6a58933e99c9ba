//! Eviction in full zones, and zone consistency after a worker is killed.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;

use testbed::{Connection, wait_until};

use super::*;

fn generate_key_targets(prefix: &str, key_count: usize) -> impl Iterator<Item = String> {
    (0..key_count).map(move |index| format!("/?key={prefix}{index}"))
}

#[test]
fn stores_documented_key_count_per_megabyte() {
    for (zone_limit, key_count) in [("quota=1r/d", 12_000), ("rate=1r/d", 32_000)] {
        let nginx = build_single_zone_config(zone_limit, "").start();
        let prefix = "long".repeat(20);
        assert_eq!(
            count_admitted_targets(&nginx, generate_key_targets(&prefix, key_count)),
            key_count
        );
        let evicted_count =
            count_admitted_targets(&nginx, generate_key_targets(&prefix, key_count));
        assert!(
            evicted_count <= key_count / 10_000,
            "{zone_limit} evicted {evicted_count}"
        );
    }
}

#[test]
fn admits_new_keys_in_full_zone_without_evicting_rejected_key() {
    // With a limit of 1, only the rejection distinguishes the over-limit key from the other keys.
    for (zone_limit, burst, limit) in [
        ("quota=1r/d", "", 1),
        ("quota=3r/d", "", 3),
        ("rate=1r/d", "", 1),
        ("rate=1r/d", "burst=2 nodelay", 3),
    ] {
        let nginx = build_server_config(
            &format!("origin_limit_zone $arg_key zone=z:32k {zone_limit};"),
            &format!("location / {{ origin_limit zone=z {burst}; empty_gif; }}"),
        )
        .start();
        assert_eq!(count_admitted(&nginx, "/?key=over_limit", 4), limit);
        assert_eq!(
            count_admitted_targets(&nginx, generate_key_targets("flood", 10_000)),
            10_000
        );
        assert_eq!(nginx.get("/?key=over_limit").status, 429, "{zone_limit}");
        assert_eq!(
            count_admitted(&nginx, "/?key=new", 4),
            limit,
            "{zone_limit}"
        );
    }
}

#[test]
fn limits_new_keys_and_preserves_usage_after_zone_overflow() {
    for (zone_limit, burst) in [
        ("quota=5r/d", ""),
        ("rate=1r/d", "burst=4 nodelay"),
        ("quota=5 period=month", ""),
    ] {
        let size = if zone_limit == "quota=5r/d" {
            "256k"
        } else {
            "64k"
        };
        let nginx = build_server_config(
            &format!("origin_limit_zone $arg_key zone=z:{size} {zone_limit};"),
            &format!("location / {{ origin_limit zone=z {burst}; empty_gif; }}"),
        )
        .start();
        let send_round_robin = |prefix, key_count, requests_per_key| {
            count_admitted_targets(
                &nginx,
                (0..requests_per_key).flat_map(|_| generate_key_targets(prefix, key_count)),
            )
        };
        assert_eq!(send_round_robin("customer", 300, 2), 600);
        assert_eq!(send_round_robin("flood", 7500, 1), 7500);
        assert_eq!(send_round_robin("client", 750, 7), 5 * 750, "{zone_limit}");
        assert_eq!(
            send_round_robin("customer", 300, 4),
            3 * 300,
            "{zone_limit}"
        );
    }
}

#[test]
fn evicts_expired_keys_before_active_keys() {
    let (clock, nginx) = start_with_frozen_clock(build_server_config(
        "origin_limit_zone $arg_key zone=z:64k quota=1r/m;",
        "location / { origin_limit zone=z; empty_gif; }",
    ));
    for _ in 0..2 {
        count_admitted_targets(&nginx, generate_key_targets("old", 2000));
    }
    clock.advance(from_secs(61));
    assert_eq!(
        count_admitted_targets(&nginx, generate_key_targets("new", 300)),
        300
    );
    assert_eq!(
        count_admitted_targets(&nginx, generate_key_targets("new", 300)),
        0
    );
}

#[test]
fn stays_available_and_consistent_when_workers_are_killed() {
    let nginx = build_single_zone_config("quota=20r/d", "")
        .workers(3)
        .start();
    let (is_done, response_count) = (AtomicBool::new(false), AtomicUsize::new(0));
    let admitted_counts: Vec<_> = (0..200).map(|_| AtomicUsize::new(0)).collect();
    let run_client = || -> std::io::Result<()> {
        let mut connection = Connection::try_open(nginx.addr())?;
        for (target, admitted_count) in
            generate_key_targets("", admitted_counts.len()).zip(&admitted_counts)
        {
            let response = connection.try_send(&Request::get(target))?;
            admitted_count.fetch_add(usize::from(response.status == 200), Relaxed);
            response_count.fetch_add(1, Relaxed);
        }
        Ok(())
    };
    let (client_count, kill_count) = (3, 10);
    thread::scope(|scope| {
        for _ in 0..client_count {
            scope.spawn(|| {
                (0..1000)
                    .take_while(|_| !is_done.load(Relaxed))
                    .for_each(|_| drop(run_client()))
            });
        }
        for kill_index in 0..kill_count {
            wait_until("traffic", || {
                response_count.load(Relaxed) > 100 * kill_index
            });
            nginx.kill_worker(nginx.worker_pids()[0]);
        }
        is_done.store(true, Relaxed);
    });

    let mut lost_permits = 0;
    for (target, admitted_count) in
        generate_key_targets("", admitted_counts.len()).zip(&admitted_counts)
    {
        let total = admitted_count.load(Relaxed) + count_admitted(&nginx, &target, 21);
        assert!(total <= 20, "{target} passed {total} times");
        lost_permits += 20 - total;
    }
    // A request that was in flight in a killed worker may have been charged.
    assert!(
        lost_permits <= client_count * kill_count,
        "{lost_permits} permits were lost"
    );
}
