//! The `dry_run` parameter of a single limit.

use super::*;

const ZONES: &str = "origin_limit_zone $arg_key zone=z:1m quota=2r/d tier=origin @STORE@;
    origin_limit_zone $arg_key zone=enforced:1m quota=5r/d tier=origin;";

#[test]
fn counts_and_logs_dry_run_limit_without_affecting_enforced_limits() {
    let backend = Backend::start_ok();
    let limits = "origin_limit zone=z dry_run; origin_limit zone=enforced;";
    let upstream =
        format!("upstream gated {{ server @BACKEND@; {limits} origin_limit_status 429; }}");
    for store in Store::create_all() {
        let nginx = store
            .build_config(
                &format!("{ZONES} {upstream}"),
                &format!(
                    "location /same_level {{ {limits} empty_gif; }}
                     location /outer {{
                         origin_limit zone=enforced;
                         location /outer/inner {{ origin_limit zone=z dry_run; empty_gif; }}
                     }}
                     location /gate {{ proxy_pass http://gated; }}"
                ),
            )
            .set("BACKEND", backend.addr())
            .start();
        for (index, path) in ["/same_level", "/outer/inner", "/gate"]
            .into_iter()
            .enumerate()
        {
            let target = format!("{path}?key=k{index}");
            assert_eq!(
                collect_statuses(&nginx, &target, 7),
                [200, 200, 200, 200, 200, 429, 429],
                "{path}"
            );
            wait_for_usage(&nginx, &format!("k{index}"), 2);
            assert_eq!(
                nginx.find_log_lines("dry run, by zone \"z\"").len(),
                3 * (index + 1)
            );
        }
        assert_eq!(
            nginx
                .get("/same_level?key=new")
                .parse_integer_header(REMAINING_HEADER),
            4
        );
        let metrics = nginx.get("/metrics").text();
        assert!(
            metrics.contains("dry_run_rejected_total{zone=\"z\",tier=\"origin\"} 6\n"),
            "{metrics}"
        );
    }
}

#[test]
fn preserves_subrequest_limit_and_unlimited_return_with_dry_run() {
    let server = "origin_limit zone=enforced;
        location /text { origin_limit zone=z dry_run; return 200; }
        location /page { origin_limit zone=dry_run dry_run; auth_request /auth; empty_gif; }
        location /auth { internal; origin_limit zone=logins; empty_gif; }";
    let zones = "origin_limit_zone $binary_remote_addr zone=dry_run:1m quota=2r/d;
        origin_limit_zone $binary_remote_addr zone=logins:1m quota=1r/d;
        origin_limit_status 403;";
    let nginx = Store::Memory
        .build_config(&format!("{ZONES} {zones}"), server)
        .start();
    assert_eq!(collect_statuses(&nginx, "/text?key=a", 7), [200; 7]);
    wait_for_usage(&nginx, "a", 2);
    assert_eq!(collect_statuses(&nginx, "/page", 2), [200, 403]);
}

#[test]
fn counts_each_dry_run_independently() {
    let backend = Backend::start_ok();
    let limits = "origin_limit zone=low dry_run; origin_limit zone=z dry_run;";
    let zones = format!(
        "origin_limit_zone $arg_key zone=low:1m quota=3r/d tier=origin;
         origin_limit_zone $arg_key zone=z:1m quota=6r/d tier=origin @STORE@;
         origin_limit_zone $arg_key zone=edge:1m quota=1r/d;
         upstream gated {{ server @BACKEND@; {limits} }}"
    );
    let locations = format!(
        "location /same_level {{ {limits} empty_gif; }}
         location /outer {{
             origin_limit zone=low dry_run;
             location /outer/inner {{ origin_limit zone=z dry_run; empty_gif; }}
         }}
         location /block {{
             origin_limit_dry_run on;
             origin_limit zone=edge; origin_limit zone=low; origin_limit zone=z dry_run;
             empty_gif;
         }}
         location /gate {{ proxy_pass http://gated; }}"
    );
    for store in Store::create_all() {
        let nginx = store
            .build_config(&zones, &locations)
            .set("BACKEND", backend.addr())
            .start();
        for (index, path) in ["/same_level", "/outer/inner", "/block", "/gate"]
            .into_iter()
            .enumerate()
        {
            let key = format!("k{index}");
            assert_eq!(
                collect_statuses(&nginx, &format!("{path}?key={key}"), 10),
                [200; 10]
            );
            wait_for_usage(&nginx, &key, 6);
            let refusal_counts = ["low", "z"].map(|zone| {
                nginx
                    .find_log_lines(&format!("dry run, by zone \"{zone}\""))
                    .len()
            });
            assert_eq!(refusal_counts, [7 * (index + 1), 4 * (index + 1)], "{path}");
        }
    }
}
