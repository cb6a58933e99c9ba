//! Plans, bursts, inheritance, bans, metrics and configuration errors.

use serde_json::json;
use testbed::{Backend, BackendResponse, Config, Connection};

use super::*;
use crate::bans::call_api;

fn read_metric(nginx: &Nginx, series: &str) -> u64 {
    let metrics = Connection::open(nginx.addr2())
        .send(&Request::get("/metrics"))
        .text();
    let prefix = format!("origin_limiter_{series} ");
    let value = metrics.lines().find_map(|line| line.strip_prefix(&prefix));
    value.expect(&metrics).parse::<f64>().unwrap() as u64
}

#[test]
fn plan_selects_the_bandwidth() {
    let config = build_config("", "bandwidth=$arg_plan default=100k", "");
    let nginx = start_with_large_file(config);
    // At the default plan, 10 MB would exceed the test's timeout.
    for (plan, byte_count, max_rate) in [
        ("", 30_000, 100 << 10),
        ("20k", 12_000, 20 << 10),
        ("30m", 10_000_000, 30 << 20),
        ("unlimited", 10_000_000, u64::MAX / 4),
        ("0", 30_000, 100 << 10),
    ] {
        let start = Instant::now();
        let downloads = [start_download(
            &nginx,
            &format!("/large?key=a{plan}&plan={plan}"),
        )];
        wait_for_bytes(&downloads, byte_count);
        assert_within_bandwidth(sum_bytes(&downloads), max_rate, start, plan);
    }
    assert_eq!(read_metric(&nginx, "invalid_values_total{zone=\"api\"}"), 1);
}

#[test]
fn exempt_requests_and_a_burst_are_not_delayed() {
    let server = "
        location /burst   { try_files /body =404; origin_limit zone=api burst=500k; }
        location /off     { try_files /body =404; origin_limit off; }
        location /bypass  { try_files /body =404; origin_limit_bypass 1; }
        location /dry_run { try_files /body =404; origin_limit zone=api dry_run; }
        location /block   { try_files /body =404; origin_limit_dry_run on; }";
    // Without the exemption, each response would exceed the test's timeout.
    let config = build_config("", "bandwidth=1k", server).file("html/body", vec![b'x'; 400_000]);
    let nginx = config.start();
    for path in ["burst", "off", "bypass", "dry_run", "block"] {
        assert_eq!(
            nginx.get(&format!("/{path}?key={path}")).body.len(),
            400_000
        );
    }
    assert_eq!(nginx.get("/body").body.len(), 400_000);
    assert_eq!(read_metric(&nginx, "empty_keys_total{zone=\"api\"}"), 1);
    let byte_count = read_metric(&nginx, "transferred_bytes_total{zone=\"api\"}");
    assert!((1_200_000..1_201_000).contains(&byte_count), "{byte_count}");
    assert_eq!(read_metric(&nginx, "limit{zone=\"api\"}"), 1024);
}

#[test]
fn request_limits_and_upload_limits_do_not_replace_a_download_limit() {
    let http = "origin_limit_zone all zone=requests:64k quota=1r/h;";
    let server =
        "location /large { origin_limit zone=requests; origin_limit zone=api direction=upload; }";
    let nginx = start_with_large_file(build_config(http, "bandwidth=100k", server));
    let (start, downloads) = (Instant::now(), [start_download(&nginx, "/large?key=a")]);
    wait_for_bytes(&downloads, 40_000);
    assert_within_bandwidth(sum_bytes(&downloads), 100 << 10, start, "inherited");

    // A refusal is not paced.
    call_api(
        &nginx,
        "override",
        json!({"key": "a", "limit": 1, "for": "60s"}),
    );
    assert_eq!(nginx.get("/large?key=a").status, 429);
    drop(downloads);
    let series = "delayed_total{zone=\"api\",tier=\"edge\"}";
    wait_until("the delayed transfer", || read_metric(&nginx, series) == 1);
}

#[test]
fn ban_ends_running_transfers_and_refuses_new_requests() {
    let parameters = "bandwidth=$arg_plan default=100k tier=origin empty_key=reject";
    let nginx = start_with_large_file(build_config("", parameters, ""));
    let downloads = ["a", "b"].map(|key| start_download(&nginx, &format!("/large?key={key}")));
    wait_until("both downloads", || {
        downloads
            .iter()
            .all(|download| download.get_byte_count() > 0)
    });
    call_api(&nginx, "ban", json!({"key": "a", "for": "600s"}));
    wait_until("the banned download's end", || downloads[0].is_closed());
    wait_for_bytes(&downloads[1..], 10_000);
    for target in ["/small?key=a", "/small?key=a&plan=unlimited"] {
        let refusal = nginx.get(target);
        assert_eq!(
            (refusal.status, refusal.header("X-RateLimit-Limit")),
            (429, None)
        );
        assert!(refusal.parse_integer_header("Retry-After") > 500);
    }
    assert_eq!(nginx.get("/small").status, 403);
    assert_eq!(nginx.get("/small?key=b&key=c").status, 400);
    call_api(&nginx, "unban", json!({"key": "a"}));
    assert_eq!(nginx.get("/small?key=a").text(), "small");
}

#[test]
fn invalid_configurations_name_their_remedy() {
    let zone = "origin_limit_zone $uri zone=b:64k bandwidth";
    for (http, expected_message) in [
        (format!("{zone}=0;"), "from 1 to 100g"),
        (format!("{zone}=5mb;"), "from 1 to 100g"),
        (format!("{zone}=$arg_plan;"), "default=SIZE"),
        (format!("{zone}=$arg_plan default=0;"), "from 1 to 100g"),
        (format!("{zone}=1m rate=1r/s;"), "two limits"),
        (format!("{zone}=1m ban=1m;"), "refuses none"),
        (format!("{zone}=1m redis=main slack=1%;"), "for requests"),
        (
            format!("{zone}=1m; origin_limit zone=b cost=2;"),
            "\"cost=2\" does not apply",
        ),
        (
            format!("{zone}=1m; origin_limit zone=b burst=$arg_a;"),
            "does not apply",
        ),
        (
            format!("{zone}=1m; origin_limit zone=b direction=up;"),
            "download, upload",
        ),
        (
            format!("{zone}=1m; origin_limit zone=b; origin_limit zone=b direction=download;"),
            "duplicate",
        ),
        (
            format!("{zone}=1m; upstream u {{ server @ADDR@; origin_limit zone=b; }}"),
            "paces clients",
        ),
        (
            format!(
                "{zone}=1m; server {{ listen @ADDR@; location / {{ origin_limit_usage zone=b; }} }}"
            ),
            "no usage",
        ),
        (
            "origin_limit_zone $uri zone=r:64k rate=1r/s; origin_limit zone=r direction=upload;"
                .to_owned(),
            "is for bandwidth=",
        ),
        (
            "origin_limit_zone $uri zone=r:64k rate=1r/s; origin_limit zone=r burst=1k;".to_owned(),
            "a whole number",
        ),
    ] {
        let check = Config::new(&http).check();
        assert!(
            !check.ok && check.output.contains(expected_message),
            "{http}: {}",
            check.output
        );
    }
}

#[test]
fn download_host_recipe_paces_an_account_by_its_plan() {
    let backend = Backend::start(|_| {
        let response = BackendResponse::ok().header("X-Account", "alice");
        response.header("X-Bandwidth", "10m")
    });
    let config = Config::from_example("downloads.conf", backend.addr());
    let config = config
        .replace("/srv/downloads", "@DIR@/html")
        .file("html/small", "small");
    let nginx = start_with_large_file(config);
    let start = Instant::now();
    let downloads = [(); 4].map(|()| start_download(&nginx, "/large"));
    wait_for_bytes(&downloads, 10_000_000);
    let burst_bytes = 4 << 20;
    assert_within_bandwidth(
        sum_bytes(&downloads) - burst_bytes,
        10 << 20,
        start,
        "alice",
    );
}

#[test]
fn lookup_describes_a_key_in_bytes() {
    let nginx = start_with_large_file(build_config("", "bandwidth=$arg_plan default=100k", ""));
    let look_up = |query| call_api(&nginx, "lookup", query);
    let idle_key = look_up(json!({"key": "a", "quota": "1000k"}));
    let get_fields =
        |answer: &serde_json::Value| ["limit", "remaining"].map(|name| answer[name].as_u64());
    assert_eq!(get_fields(&idle_key), [Some(1_024_000), Some(102_400)]);

    call_api(
        &nginx,
        "override",
        json!({"key": "a", "limit": 5000, "for": "1h"}),
    );
    let _download = start_download(&nginx, "/large?key=a");
    let busy_key = testbed::wait_for("an exhausted burst", || {
        Some(look_up(json!({"key": "a"}))).filter(|answer| answer["remaining"] == 0)
    });
    assert_eq!(
        (&busy_key["limit"], &busy_key["passes"]),
        (&json!(5000), &json!(true))
    );
    assert!(
        (450..=700).contains(&busy_key["used"].as_u64().unwrap()),
        "{busy_key}"
    );
}

#[testbed::requires(lua)]
#[test]
fn lua_cannot_charge_a_bandwidth() {
    let http = format!(
        "lua_package_path \"{}/lua/?.lua;;\";",
        testbed::project_root().display()
    );
    let server = "location /lua { content_by_lua_block {
        ngx.print(select(2, require('resty.origin_limit').incoming('api', 'a')))
    } }";
    let nginx = build_config(&http, "bandwidth=1m", server).start();
    assert_eq!(
        nginx.get("/lua").text(),
        "zone \"api\" has bandwidth=, which Lua cannot use"
    );
}

#[test]
fn file_that_an_error_page_serves_for_a_refusal_is_paced() {
    let http = "origin_limit_zone all zone=requests:64k quota=1r/h;";
    let server = "origin_limit zone=requests; error_page 429 = /large?$args;";
    let nginx = start_with_large_file(build_config(http, "bandwidth=100k", server));
    assert_eq!(nginx.get("/small").status, 200);
    let (start, downloads) = (Instant::now(), [start_download(&nginx, "/small?key=a")]);
    wait_for_bytes(&downloads, 40_000);
    assert_within_bandwidth(sum_bytes(&downloads), 100 << 10, start, "error_page");
}
