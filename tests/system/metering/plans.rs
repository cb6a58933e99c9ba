//! Per-key plans for `rate=`, `burst=` and `concurrency=`.

use super::*;

#[test]
fn applies_per_key_rate_and_burst() {
    for store in Store::create_all() {
        let nginx = store
            .build_config(
                "origin_limit_zone $arg_key zone=z:1m rate=$arg_rate default=1r/d tier=origin @STORE@;",
                "location / { origin_limit zone=z burst=$arg_burst nodelay; empty_gif; }",
            )
            .start();
        let send_requests = |arguments: &str, request_count| {
            let target = format!("/?{arguments}");
            let admitted_count = collect_statuses(&nginx, &target, request_count)
                .iter()
                .filter(|&&status| status == 200)
                .count();
            let retry_after = nginx
                .get(&target)
                .header(RETRY_AFTER_HEADER)
                .map(|retry_after| retry_after.parse::<u64>().unwrap().div_ceil(3600));
            (admitted_count, retry_after)
        };
        assert_eq!(send_requests("key=default", 3), (1, Some(24)));
        assert_eq!(
            send_requests("key=hourly&rate=1r/h&burst=4", 9),
            (5, Some(1))
        );
        assert_eq!(
            send_requests("key=invalid&rate=fast&burst=lots", 3),
            (1, Some(24))
        );
        assert_eq!(send_requests("key=none&rate=0", 3), (0, None));
        assert_eq!(send_requests("key=unlimited&rate=Unlimited", 9), (9, None));
        // A larger `burst=` applies immediately, and the usage is preserved.
        assert_eq!(send_requests("key=hourly&rate=1r/h&burst=6", 9).0, 2);
        assert_eq!(
            get_usage(&nginx, "key=hourly&rate=1r/h&burst=9")["remaining"],
            3
        );
    }
}

#[test]
fn applies_per_key_concurrency() {
    let (backend, latch) = Backend::start_blocking();
    let nginx = Store::Memory
        .build_config(
            "origin_limit_zone $arg_key zone=z:1m concurrency=$arg_slots default=1;",
            "location / { origin_limit zone=z; proxy_pass http://@BACKEND@; }",
        )
        .set("BACKEND", backend.addr())
        .start();
    let mut slot_holders = Vec::new();
    for (arguments, slot_count) in [("key=a", 1), ("key=b&slots=3", 3), ("key=c&slots=0", 0)] {
        for _ in 0..slot_count {
            let mut connection = nginx.connect();
            connection.write(&Request::get(format!("/hold?{arguments}")));
            slot_holders.push(connection);
        }
        wait_until("the slots are held", || {
            backend.in_flight_count() == slot_holders.len()
        });
        assert_eq!(
            nginx.get(&format!("/?{arguments}")).status,
            429,
            "{arguments}"
        );
    }
    assert_eq!(nginx.get("/?key=b&slots=4").status, 200);
    latch.open();
}

#[test]
fn rejects_variable_burst_with_guards() {
    let zone = "origin_limit_zone $arg_key zone=z:1m rate=100r/s guards=10r/s keys_per_ip=2;";
    let check = Store::Memory
        .build_config(zone, "origin_limit zone=z burst=$arg_burst;")
        .check();
    assert!(
        !check.ok && check.output.contains("guards="),
        "{}",
        check.output
    );
}

#[test]
fn rejects_zero_cost_reservation_when_plan_is_zero() {
    let zone = "origin_limit_zone $arg_key zone=z:1m quota=$arg_plan default=9 window=1d tier=origin @STORE@;";
    let server = "location / { origin_limit zone=z cost=0 settle=$arg_cost; empty_gif; }";
    for store in Store::create_all() {
        let nginx = store.build_config(zone, server).start();
        assert_eq!(collect_statuses(&nginx, "/?key=a&plan=0&cost=5", 1), [429]);
        assert_eq!(collect_statuses(&nginx, "/?key=a&plan=1&cost=5", 1), [200]);
    }
}
