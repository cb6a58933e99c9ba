//! Which zone state a reload preserves, and which it resets.

use std::io::Write;
use std::path::Path;

use testbed::{run_concurrently, wait_until};

use super::*;

const QUOTA_ZONE: &str = "$arg_key zone=z:1m quota=5r/h";
const RATE_ZONE: &str = "$arg_key zone=z:1m rate=1r/h";

fn start_nginx(zone: &str, limit: &str) -> Nginx {
    build_server_config(
        "origin_limit_zone @ZONE@;",
        "location / { origin_limit zone=z @LIMIT@; empty_gif; }",
    )
    .set("ZONE", zone)
    .set("LIMIT", limit)
    .workers(2)
    .start()
}

/// Consumes 3 permits, reloads, and returns the remaining permit count. Each configuration is a
/// pair of zone parameters and limit parameters.
fn count_remaining_after_reload(old_config: (&str, &str), new_config: (&str, &str)) -> usize {
    let mut nginx = start_nginx(old_config.0, old_config.1);
    let target = "/?key=a&other=a";
    assert_eq!(count_admitted(&nginx, target, 3), 3);
    nginx
        .set("ZONE", new_config.0)
        .set("LIMIT", new_config.1)
        .reload();
    count_admitted(&nginx, target, 200)
}

#[test]
fn preserves_quota_usage_when_limit_or_size_changes() {
    for (zone, expected_remaining) in [
        (QUOTA_ZONE, 2),
        ("$arg_key zone=z:1m quota=100r/h", 97),
        ("$arg_key zone=z:1m quota=2r/h", 0),
        ("$arg_key zone=z:1m quota=$arg_plan default=9 window=1h", 6),
        ("$arg_key zone=z:4m quota=5r/h", 2),
        ("$arg_key zone=z:32k quota=6r/h", 3),
    ] {
        assert_eq!(
            count_remaining_after_reload((QUOTA_ZONE, ""), (zone, "")),
            expected_remaining,
            "{zone}"
        );
    }
}

#[test]
fn preserves_bucket_level_when_limit_or_size_changes() {
    for (zone, limit, expected_remaining) in [
        (RATE_ZONE, "burst=4 nodelay", 2),
        (RATE_ZONE, "burst=9 nodelay", 7),
        ("$arg_key zone=z:1m rate=2r/h", "burst=4 nodelay", 2),
        ("$arg_key zone=z:1m rate=1r/d", "burst=4 nodelay", 2),
        ("$arg_key zone=z:2m rate=1r/h", "burst=4 nodelay", 2),
    ] {
        assert_eq!(
            count_remaining_after_reload((RATE_ZONE, "burst=4 nodelay"), (zone, limit)),
            expected_remaining,
            "{zone} {limit}"
        );
    }
}

#[test]
fn resets_usage_when_key_zone_type_or_window_changes() {
    for new_config in [
        ("$arg_other zone=z:1m quota=5r/h", ""),
        ("$arg_key zone=z:1m quota=5r/d", ""),
        (RATE_ZONE, "burst=4 nodelay"),
    ] {
        assert_eq!(
            count_remaining_after_reload((QUOTA_ZONE, ""), new_config),
            5,
            "{new_config:?}"
        );
    }
    assert_eq!(
        count_remaining_after_reload((RATE_ZONE, "burst=4 nodelay"), (QUOTA_ZONE, "")),
        5
    );
}

#[test]
fn migrates_every_key_on_resize() {
    let mut nginx = start_nginx("$arg_key zone=z:1m quota=1r/h", "");
    let generate_targets = || (0..2000).map(|key| format!("/?key={key}"));
    assert_eq!(count_admitted_targets(&nginx, generate_targets()), 2000);
    for size in ["3m", "512k"] {
        nginx
            .set("ZONE", format!("$arg_key zone=z:{size} quota=1r/h"))
            .reload();
        assert_eq!(
            count_admitted_targets(&nginx, generate_targets()),
            0,
            "{size}"
        );
    }
}

#[test]
fn preserves_state_after_failed_reload() {
    let mut nginx = start_nginx(QUOTA_ZONE, "");
    assert_eq!(count_admitted(&nginx, "/?key=a", 2), 2);
    // The first reload fails in the module. The second fails in nginx, after the module has
    // accepted a different zone type.
    nginx.set("ZONE", RATE_ZONE).set("LIMIT", "bogus");
    assert!(nginx.try_reload().is_err());
    nginx.set("LIMIT", "; access_log /nonexistent/directory/access.log");
    assert!(nginx.try_reload().is_err());
    assert_eq!(count_admitted(&nginx, "/?key=a", 1), 1);
    nginx.set("ZONE", QUOTA_ZONE).set("LIMIT", "").reload();
    assert_eq!(count_admitted(&nginx, "/?key=a", 5), 2);
}

#[test]
fn admits_exact_quota_during_reloads_under_load() {
    let nginx = start_nginx("$arg_key zone=z:1m quota=600r/h", "");
    let admitted_counts = run_concurrently(4, |client_index| {
        if client_index == 0 {
            (0..3).for_each(|_| nginx.reload());
            return 0;
        }
        let send_request = || nginx.connect().try_send(&Request::get("/?key=a"));
        // A worker that is shutting down may close a connection before it reads the request.
        (0..400)
            .inspect(|_| std::thread::sleep(from_millis(1)))
            .filter(|_| send_request().is_ok_and(|response| response.status == 200))
            .count()
    });
    assert_eq!(admitted_counts.iter().sum::<usize>(), 600);
}

#[test]
fn counts_admissions_by_old_worker_after_resize() {
    let mut nginx = start_nginx("$arg_key zone=z:1m quota=5r/h tier=origin", "");
    let get_remaining = |nginx: &Nginx| {
        nginx
            .get("/?key=a&cost=0")
            .parse_integer_header(REMAINING_HEADER)
    };
    nginx.set("LIMIT", "cost=$arg_cost").reload();
    let mut slow_client = nginx.connect();
    assert_eq!(
        slow_client
            .send(&Request::get("/?key=a"))
            .parse_integer_header(REMAINING_HEADER),
        4
    );
    // A partially received request prevents the old worker from exiting.
    let mut socket = slow_client.stream().get_ref().try_clone().unwrap();
    socket
        .write_all(b"GET /?key=a&cost=3 HTTP/1.1\r\n")
        .unwrap();
    nginx
        .set("ZONE", "$arg_key zone=z:2m quota=5r/h tier=origin")
        .reload();
    assert_eq!(get_remaining(&nginx), 4);

    socket.write_all(b"Host: a\r\n\r\n").unwrap();
    wait_until("the old worker's count", || get_remaining(&nginx) == 1);
}

#[test]
fn leaks_no_mappings_or_descriptors_in_master() {
    let mut nginx = start_nginx(QUOTA_ZONE, "");
    let master = nginx.master_pid();
    let count_resources = || {
        let maps = std::fs::read_to_string(format!("/proc/{master}/maps")).unwrap();
        let descriptors = std::fs::read_dir(format!("/proc/{master}/fd")).unwrap();
        (maps.matches(" rw-s ").count(), descriptors.count())
    };
    let initial_counts = count_resources();
    for zone in [
        RATE_ZONE,
        "$arg_key zone=z:2m quota=5r/h",
        QUOTA_ZONE,
        QUOTA_ZONE,
    ] {
        let old_workers = nginx.worker_pids();
        nginx.set("ZONE", zone).reload();
        // The master unmaps a resized zone at the first reload after its last worker has exited.
        let is_reaped = |worker| !Path::new(&format!("/proc/{worker}")).exists();
        wait_until("the old workers to exit", || {
            old_workers.iter().all(is_reaped)
        });
    }
    wait_until("the old zones to be released", || {
        count_resources() == initial_counts
    });
}

#[test]
fn allows_removing_all_directives_on_reload() {
    let mut nginx = start_nginx(QUOTA_ZONE, "");
    assert_eq!(count_admitted(&nginx, "/?key=a", 6), 5);
    nginx
        .set_http("server { listen @ADDR@; location / { empty_gif; } }")
        .reload();
    assert_eq!(count_admitted(&nginx, "/?key=a", 6), 6);
}
