//! Addresses as keys. The tests set them in `X-Real-IP`, which the realip module trusts.

use super::*;

#[test]
fn embedded_ipv4_address_is_the_ipv4_key() {
    for (http, key) in [
        ("", "$origin_limit_addr"),
        ("origin_limit_key $client address;", "$client"),
        ("origin_limit_key $client bearer;", "$client"),
    ] {
        let (nginx, _redis) = start_every_zone_kind(http, "", key);
        for zone in list_zone_names() {
            let status = |address: &str| {
                let request = build_request(&zone, &[("X-Real-IP", address)]);
                nginx.send(&request).status
            };
            let ipv6_clients = [1, 2, 3, 4, 5, 6].map(|n| status(&format!("64:ff9b::c000:20{n}")));
            assert_eq!(ipv6_clients, [200; 6], "{http} {zone}");
            assert_eq!(
                ["192.0.2.1", "::ffff:192.0.2.1", "64:ff9b::192.0.2.1"].map(status),
                [200, 200, 429],
                "{http} {zone}"
            );
            assert_eq!(get_usage(&nginx, &zone, "64:ff9b::c000:202"), 1);
            assert_eq!(get_usage(&nginx, &zone, "192.0.2.2"), 1);
        }
    }
}

#[test]
fn wide_and_narrow_prefix_limits_both_apply() {
    let nginx = build_site_config(
        "origin_limit_key $narrow address;
         origin_limit_key $wide address ipv4=23 ipv6=48;
         origin_limit_zone $narrow zone=narrow:64k quota=1r/h;
         origin_limit_zone $wide zone=wide:64k quota=2r/h;
         add_header X-Zone $origin_limit_zone always;",
        "location / { origin_limit zone=narrow; origin_limit zone=wide; empty_gif; }",
    )
    .start();
    for (address, refused_by) in [
        ("2001:db8:1:1::1", None),
        ("2001:db8:1:1::2", Some("narrow")),
        ("2001:db8:1:2::1", None),
        ("2001:db8:1:ffff::1", Some("wide")),
        ("2001:db8:2::1", None),
        ("198.51.100.1", None),
        ("::ffff:198.51.100.1", Some("narrow")),
        ("198.51.101.255", None),
        ("64:ff9b::198.51.100.9", Some("wide")),
        ("198.51.102.0", None),
    ] {
        let response = nginx.send(&build_request("", &[("X-Real-IP", address)]));
        let zone = response.header("X-Zone").filter(|_| response.status == 429);
        assert_eq!(zone, refused_by, "{address}");
    }
    for typed in ["2001:db8:1:9::9", "2001:db8:1::/48", "198.51.101.7"] {
        assert_eq!(get_usage(&nginx, "wide", typed), 2, "{typed}");
    }
}
