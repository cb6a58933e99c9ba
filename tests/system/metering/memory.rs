//! A zone takes memory for the keys that it has, not for its size.

use testbed::process::read_status_kilobytes;

use super::*;

/// Returns the worker's resident shared memory after two requests for each of 100 keys.
fn measure_large_zone(store: &Store, limit: &str) -> usize {
    let zone = format!("origin_limit_zone $arg_key zone=z:1g {limit} tier=origin @STORE@;");
    let location = "location / { origin_limit zone=z; empty_gif; }";
    let nginx = store.build_config(&zone, location).start();
    for remaining in [8, 7] {
        for key in 0..100 {
            let response = nginx.get(&format!("/?key={key}"));
            assert_eq!(response.parse_integer_header(REMAINING_HEADER), remaining);
        }
        assert_eq!(nginx.get("/metrics").status, 200);
        // A dropped connection starts a scan of the whole zone.
        if let (Store::Redis(redis), 8) = (store, remaining) {
            redis.run_command("FLUSHALL");
            redis.run_command("CLIENT KILL TYPE normal");
            wait_until("all keys to be restored", || {
                redis.list_keys("origin_limit:v1:z:*").len() == 100
            });
            wait_for_usage(&nginx, "0", 1);
        }
    }
    read_status_kilobytes(nginx.worker_pids()[0], "RssShmem").unwrap()
}

#[test]
fn keeps_large_billing_zone_with_few_keys_small() {
    for store in [Store::Memory, Store::Redis(Redis::start())] {
        let kilobytes = measure_large_zone(&store, "quota=9 period=month");
        assert!(kilobytes < 8 << 10, "{kilobytes} kB");
    }
}

#[test]
fn keeps_large_ledger_with_few_keys_small() {
    let kilobytes = measure_large_zone(&Store::Redis(Redis::start()), "quota=9r/d");
    assert!(kilobytes < 8 << 10, "{kilobytes} kB");
}

#[test]
fn keeps_many_idle_zones_in_redis_small() {
    const ZONE_COUNT: usize = 1000;
    let zones = String::from_iter((0..ZONE_COUNT).map(|index| {
        let limit = ["quota=9r/m", "concurrency=9"][index % 2];
        format!("origin_limit_zone $arg_key zone=z{index}:64k {limit} @STORE@;")
    }));
    let store = Store::Redis(Redis::start());
    let zone = "origin_limit_zone $arg_key zone=z:64k quota=9r/m tier=origin @STORE@;";
    let location = "location / { origin_limit zone=z; empty_gif; }";
    let nginx = store
        .build_config(&(zones + zone), location)
        .workers(4)
        .start();
    assert_eq!(nginx.get("/?key=a").status, 200);
    std::thread::sleep(std::time::Duration::from_millis(1200));
    // 64 workers must fit into 500 MB. They share most of their pages with the master.
    for worker in nginx.worker_pids() {
        let memory_map = std::fs::read_to_string(format!("/proc/{worker}/smaps_rollup")).unwrap();
        let (_, field) = memory_map.split_once("Private_Dirty:").unwrap();
        let kilobytes: usize = field.split_whitespace().next().unwrap().parse().unwrap();
        assert!(kilobytes < 7 << 10, "{kilobytes} kB");
    }
}
