//! Internal redirects: each zone of every visited location is charged once.

use super::*;

fn start_nginx(tier: &str, server: &str) -> Nginx {
    build_server_config(
        &format!(
            "origin_limit_zone all zone=two:1m quota=2r/h tier={tier};
             origin_limit_zone all zone=five:1m quota=5r/h tier={tier};"
        ),
        server,
    )
    .file("html/index.html", "index")
    .file("html/error.html", "error")
    .start()
}

const REDIRECTS: [&str; 6] = [
    "index index.html;",
    "try_files /none /index.html;",
    "try_files /none @named;",
    "index none; error_page 403 = /index.html;",
    "index none; error_page 403 = @named;",
    "proxy_pass http://@ADDR3@;",
];

/// Starts nginx where `/` redirects to `/index.html` with `redirect`, one of [`REDIRECTS`].
fn start_with_redirect(tier: &str, redirect: &str, first_zone: &str, second_zone: &str) -> Nginx {
    start_nginx(
        tier,
        &format!(
            "location = / {{ origin_limit zone={first_zone}; {redirect} }}
             location = /index.html {{ origin_limit zone={second_zone}; }}
             location @named {{ origin_limit zone={second_zone}; try_files /index.html =404; }}
             }} server {{ listen @ADDR3@; add_header X-Accel-Redirect /index.html; return 200;"
        ),
    )
}

#[test]
fn charges_zone_once_across_redirect() {
    for tier in ["edge", "origin"] {
        for redirect in REDIRECTS {
            let nginx = start_with_redirect(tier, redirect, "five", "five");
            let response = nginx.get("/");
            assert_eq!(response.text(), "index", "{redirect}");
            assert_eq!(
                response.header(REMAINING_HEADER),
                (tier == "origin").then_some("4")
            );
            assert_eq!(count_admitted(&nginx, "/", 9), 4, "{tier} {redirect}");
        }
    }
}

#[test]
fn applies_zones_of_both_locations() {
    for tier in ["edge", "origin"] {
        for redirect in REDIRECTS {
            for (first_zone, second_zone) in [("five", "two"), ("two", "five")] {
                let nginx = start_with_redirect(tier, redirect, first_zone, second_zone);
                assert_eq!(
                    nginx.get("/").header(LIMIT_HEADER),
                    (tier == "origin").then_some("2")
                );
                assert_eq!(
                    count_admitted(&nginx, "/", 4),
                    1,
                    "{tier} {redirect} {first_zone} {second_zone}"
                );
            }
        }
    }
}

#[test]
fn applies_limit_of_rewrite_target() {
    let nginx = start_nginx(
        "edge",
        "location /old { rewrite ^ /index.html last; } location /index.html { origin_limit zone=two; }",
    );
    assert_eq!(count_admitted(&nginx, "/old", 9), 2);
}

#[test]
fn does_not_limit_error_page_of_rejection() {
    for tier in ["edge", "origin"] {
        let nginx = start_nginx(
            tier,
            "error_page 429 /error.html;
             recursive_error_pages on;
             location / { origin_limit zone=two; }
             location /error.html { origin_limit zone=two; origin_limit zone=five; }
             location /five { origin_limit zone=five; empty_gif; }",
        );
        assert_eq!(count_admitted(&nginx, "/", 9), 2);
        let rejection = nginx.get("/");
        assert_eq!(
            (rejection.status, rejection.text().as_str()),
            (429, "error"),
            "{tier}"
        );
        assert_eq!(count_admitted(&nginx, "/five", 5), 5, "{tier}");
    }
}

#[test]
fn enforces_limit_after_redirect_from_dry_run_location() {
    for tier in ["edge", "origin"] {
        let dry_run = "origin_limit_dry_run on; index index.html;";
        let nginx = start_with_redirect(tier, dry_run, "two", "two");
        assert_eq!(
            nginx.collect_statuses(&Request::get("/"), 4),
            [200, 200, 429, 429]
        );
    }
}
