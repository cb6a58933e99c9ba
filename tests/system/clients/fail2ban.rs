//! Which log lines fail2ban's default filter matches.

use std::collections::BTreeSet;
use std::process::Command;

use testbed::{Backend, wait_until};

use super::*;

fn find_banned_addresses(nginx: &Nginx) -> BTreeSet<String> {
    let output = Command::new("fail2ban-regex")
        .args(["--usedns=no", "--out=ip"])
        .arg(nginx.directory().join("logs/error.log"))
        .arg("nginx-limit-req")
        .output()
        .expect("fail2ban is installed");
    assert!(output.status.success(), "{output:?}");
    let addresses = String::from_utf8(output.stdout).unwrap();
    addresses.lines().map(str::to_owned).collect()
}

#[test]
fn filter_matches_edge_refusals_but_not_origin_refusals() {
    let (nginx, _redis) = start_every_zone_kind("", "", "all");
    let mut attackers = BTreeSet::new();
    for (number, zone) in (1..).zip(list_zone_names()) {
        let address = format!("192.0.2.{number}");
        let statuses = nginx.collect_statuses(&build_request(&zone, &[("X-Real-IP", &address)]), 4);
        assert_eq!(statuses[3], 429);
        nginx.send(&build_request(
            &zone,
            &[("X-Real-IP", &address), ("X-Cost", "4")],
        ));
        if zone.starts_with("edge") {
            attackers.insert(address);
        } else {
            let line = nginx.wait_for_log(&format!(
                "quota exceeded by zone \"{zone}\", reason: over_limit, id: "
            ));
            assert!(line.contains(&format!(", client: {address},")), "{line}");
        }
    }
    assert_eq!(find_banned_addresses(&nginx), attackers);
}

#[test]
fn concurrency_and_gate_refusals_have_distinct_log_messages() {
    let (backend, latch) = Backend::start_blocking();
    let nginx = build_site_config(
        "origin_limit_zone all zone=edge:64k concurrency=1;
         origin_limit_zone all zone=origin:64k concurrency=1 tier=origin;
         origin_limit_zone all zone=gate:64k concurrency=1;
         upstream gated { server @BACKEND@; origin_limit zone=gate; }",
        "location /hold   { origin_limit zone=edge; origin_limit zone=origin; proxy_pass http://gated; }
         location /edge   { origin_limit zone=edge; empty_gif; }
         location /origin { origin_limit zone=origin; empty_gif; }
         location /gate   { proxy_pass http://gated; }",
    )
    .set("BACKEND", backend.addr())
    .start();
    let mut holder = nginx.connect();
    holder.write(&Request::get("/hold"));
    wait_until("the slots to be held", || backend.in_flight_count() == 1);
    for (path, address, status, words) in [
        (
            "edge",
            "192.0.2.1",
            429,
            r#"limiting connections by zone "edge", client: 192.0.2.1,"#,
        ),
        (
            "origin",
            "192.0.2.2",
            429,
            r#"quota exceeded by zone "origin", reason: over_limit, id: "#,
        ),
        ("gate", "192.0.2.3", 503, "limiting fetches"),
    ] {
        assert_eq!(
            nginx
                .send(&build_request(path, &[("X-Real-IP", address)]))
                .status,
            status
        );
        nginx.wait_for_log(words);
    }
    latch.open();
    // From version 1.1 on, the filter also matches the message of `limit_conn`.
    assert!(
        find_banned_addresses(&nginx)
            .iter()
            .all(|address| address == "192.0.2.1")
    );
}
