//! Inheritance of `origin_limit` between configuration levels.

use super::*;

/// Each zone is keyed on `$uri`, so every location has its own counters.
fn start_nginx(http: &str, server: &str) -> Nginx {
    let zones = "origin_limit_zone $uri zone=edge2:1m quota=2r/h;
                 origin_limit_zone $uri zone=edge4:1m quota=4r/h;
                 origin_limit_zone $uri zone=api1:1m quota=1r/h tier=origin;
                 origin_limit_zone $uri zone=api3:1m quota=3r/h tier=origin;
                 origin_limit_zone $uri zone=slots:1m concurrency=9;";
    build_server_config(&format!("{zones} {http}"), server)
        .file("html/if", "")
        .file("html/except", "")
        .start()
}

#[test]
fn overrides_only_inherited_limits_of_same_kind() {
    let nginx = start_nginx(
        "origin_limit zone=edge2;",
        "location /inherits { empty_gif; }
         location /edge { origin_limit zone=edge4; empty_gif; }
         location /origin { origin_limit zone=api3; empty_gif; }
         location /slots { origin_limit zone=slots; empty_gif; }
         location /outer {
             origin_limit zone=api1;
             location /outer/edge { origin_limit zone=edge4; empty_gif; }
             location /outer/both { origin_limit zone=edge4; origin_limit zone=api3; empty_gif; }
         }",
    );
    for (target, expected) in [
        ("/inherits", 2),
        ("/edge", 4),
        ("/origin", 2),
        ("/slots", 2),
        ("/outer/edge", 1),
        ("/outer/both", 3),
    ] {
        assert_eq!(count_admitted(&nginx, target, 9), expected, "{target}");
    }
}

#[test]
fn disables_all_inherited_limits_with_off() {
    let nginx = start_nginx(
        "origin_limit zone=edge2;",
        "origin_limit zone=api1;
         location /off {
             origin_limit off;
             empty_gif;
             location /off/nested { empty_gif; }
             location /off/again { origin_limit zone=api3; empty_gif; }
         }",
    );
    for (target, expected) in [("/off", 9), ("/off/nested", 9), ("/off/again", 3)] {
        assert_eq!(count_admitted(&nginx, target, 9), expected, "{target}");
    }
}

#[test]
fn applies_limits_inside_if_and_limit_except() {
    let nginx = start_nginx(
        "",
        "location /if { origin_limit zone=edge2; if ($arg_x) { set $y 1; } }
         location /except { origin_limit zone=api1; limit_except POST { allow all; } }",
    );
    assert_eq!(count_admitted(&nginx, "/if?x=1", 9), 2);
    assert_eq!(count_admitted(&nginx, "/except", 9), 1);
}

#[test]
fn limits_return_in_location_with_own_limit() {
    let nginx = start_nginx(
        "",
        "location /edge { origin_limit zone=edge2; return 200 hello; }
         location /first { return 200 hello; origin_limit zone=edge2; }
         location /origin { origin_limit zone=api3; set $text hello; return 200 $text; }
         location /moved { origin_limit zone=edge2; return 302 /elsewhere; }
         location /empty { origin_limit zone=api1; return 204; }",
    );
    for (target, expected_status, allowed_count) in [
        ("/edge", 200, 2),
        ("/first", 200, 2),
        ("/origin", 200, 3),
        ("/moved", 302, 2),
        ("/empty", 204, 1),
    ] {
        for response in (0..allowed_count).map(|_| nginx.get(target)) {
            assert_eq!(response.status, expected_status, "{target}");
            assert!(
                expected_status != 200 || response.text() == "hello",
                "{response:?}"
            );
            assert_eq!(
                response.header("Location").is_some(),
                expected_status == 302
            );
        }
        let rejection = nginx.get(target);
        assert_eq!(
            (rejection.status, rejection.header("Location")),
            (429, None),
            "{target}"
        );
        assert_eq!(rejection.json()["error"], "rate_limited");
    }
}

#[test]
fn does_not_count_return_inside_if_or_under_inherited_limit() {
    let nginx = start_nginx(
        "origin_limit zone=edge2;",
        "location /inherited { return 200; }
         location /if { origin_limit zone=api1; if ($arg_early) { return 200; } empty_gif; }",
    );
    assert_eq!(count_admitted(&nginx, "/inherited", 9), 9);
    assert_eq!(count_admitted(&nginx, "/if?early=1", 9), 9);
    assert_eq!(count_admitted(&nginx, "/if", 9), 1);
}
