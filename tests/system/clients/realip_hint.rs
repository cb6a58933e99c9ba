//! The hint for a zone that limits a proxy's address.

use std::time::Duration;

use testbed::FakeClock;

use super::*;

const FORWARDED_FOR: (&str, &str) = ("X-Forwarded-For", "192.0.2.1, 192.0.2.2");

fn start_site(key: &str, clock: &FakeClock) -> Nginx {
    let http = format!(
        "origin_limit_key $client header=X-Api-Key;
         origin_limit_zone {key} zone=z:64k quota=1r/h ban=1h;"
    );
    let config = build_site_config(&http, "location / { origin_limit zone=z; empty_gif; }");
    config.workers(2).clock(clock).start()
}

/// The number of hints in the log, and whether the status has one.
fn get_hints(nginx: &Nginx) -> (usize, bool) {
    let status = send_to_api(nginx, &Request::get("/status?format=json")).json();
    let log_count = nginx.find_log_lines("realip module").len();
    (log_count, status["zones"][0]["needs_realip"] == true)
}

#[test]
fn hint_is_logged_once_a_minute_and_expires() {
    let clock = FakeClock::create_frozen();
    let nginx = start_site("$origin_limit_addr", &clock);
    let forwarded = build_request("", &[FORWARDED_FOR]);
    nginx.send(&forwarded);
    assert_eq!(get_hints(&nginx), (0, false));
    for expected_count in [1, 2] {
        assert_eq!(nginx.collect_statuses(&forwarded, 5), [429; 5]);
        assert_eq!(get_hints(&nginx), (expected_count, true));
        clock.advance(Duration::from_secs(61));
    }
    clock.advance(Duration::from_secs(61));
    assert_eq!(get_hints(&nginx), (2, false));
}

#[test]
fn hint_needs_an_address_key_a_private_peer_and_a_forwarding_header() {
    let clock = FakeClock::create_frozen();
    let private_client = [("X-Real-IP", "10.0.0.7"), ("X-Forwarded-For", "10.0.0.7")];
    for (key, headers, is_expected) in [
        (
            "$binary_remote_addr",
            &[("Forwarded", "for=192.0.2.1")][..],
            true,
        ),
        ("$client", &[FORWARDED_FOR], true),
        (
            "$remote_addr",
            &[FORWARDED_FOR, ("X-Real-IP", "fd00::1")],
            true,
        ),
        ("$client", &[FORWARDED_FOR, (KEY, "alice")], false),
        ("$remote_addr", &[], false),
        (
            "$remote_addr",
            &[FORWARDED_FOR, ("X-Real-IP", "198.51.100.1")],
            false,
        ),
        ("$remote_addr", &private_client, false),
    ] {
        let nginx = start_site(key, &clock);
        assert_eq!(
            nginx.collect_statuses(&build_request("", headers), 2),
            [200, 429]
        );
        assert_eq!(
            get_hints(&nginx),
            (is_expected.into(), is_expected),
            "{key} {headers:?}"
        );
    }
}
