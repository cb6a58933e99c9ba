//! The examples in `nginx-conf/`.

use std::fs;

use testbed::{Backend, BackendResponse, project_root};

use super::*;

fn start_example(name: &str, backend: &Backend) -> (FakeClock, Nginx) {
    start_with_frozen_clock(Config::from_example(name, backend.addr()))
}

#[test]
fn loads_every_example_without_warnings_and_serves_requests() {
    let backend = Backend::start(|_| {
        (BackendResponse::ok().header("X-Customer", "acme")).header("X-Account", "acme")
    });
    let files = fs::read_dir(project_root().join("nginx-conf")).unwrap();
    let names = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    let names: Vec<_> = names.filter(|name| name.ends_with(".conf")).collect();
    assert!(names.len() >= 4);
    for name in names {
        let mut config = Config::from_example(&name, backend.addr());
        if name == "downloads.conf" {
            config = (config.replace("/srv/downloads", "@DIR@")).file("v1/index.html", "ok");
        }
        let check = config.clone().check();
        assert!(
            check.ok && !check.output.contains("[warn]"),
            "{name}: {}",
            check.output
        );
        let response = config
            .start()
            .send(&Request::get("/v1/").header("X-Api-Key", "alice"));
        assert_eq!(
            (response.status, response.text().as_str()),
            (200, "ok"),
            "{name}"
        );
    }
}

#[test]
fn loads_beside_many_other_variables_without_a_hash_warning() {
    let maps: String = (0..100)
        .map(|index| format!("map $uri $variable_of_another_module_{index} {{ default 0; }}"))
        .collect();
    let check = Config::new(maps).check();
    assert!(
        check.ok && !check.output.contains("[warn]"),
        "{}",
        check.output
    );
}

#[test]
fn api_example_limits_keyed_and_anonymous_requests_but_not_health_checks() {
    let backend = Backend::start_ok();
    let (_clock, nginx) = start_example("api.conf", &backend);
    assert_eq!(count_admitted(&nginx, "/v1/", 101), 100);
    let address_as_key_request = Request::get("/v1/").header("X-Api-Key", "127.0.0.1");
    assert_eq!(
        nginx
            .send(&address_as_key_request)
            .parse_integer_header(REMAINING_HEADER),
        99
    );
    assert_eq!(nginx.get("/healthz").status, 204);
    assert_eq!(backend.request_count(), 101);
}

#[test]
fn plans_example_charges_account_by_plan_and_cost() {
    let backend = Backend::start(|request| match request.target.as_str() {
        "/authenticate" => BackendResponse::ok()
            .header("X-Account", "acme")
            .header("X-Plan", 25),
        _ => BackendResponse::ok(),
    });
    let (_clock, nginx) = start_example("plans.conf", &backend);
    assert_eq!(collect_statuses(&nginx, "/v1/export", 3), [200, 200, 429]);
    assert_eq!(count_admitted(&nginx, "/v1/", 9), 5);
}

#[test]
fn plans_example_reports_quota_instead_of_lower_concurrency() {
    let backend = Backend::start(|_| {
        BackendResponse::ok()
            .header("X-Account", "acme")
            .header("X-Plan", "1000.0")
    });
    let (_clock, nginx) = start_example("plans.conf", &backend);
    for remaining in [999, 998, 997, 996] {
        let response = nginx.get("/v1/");
        assert_eq!(
            [LIMIT_HEADER, REMAINING_HEADER].map(|name| response.parse_integer_header(name)),
            [1000, remaining]
        );
    }
}

#[test]
fn edge_example_rejects_excess_requests_and_bypasses_monitor() {
    let backend = Backend::start_ok();
    let (_clock, nginx) = start_example("edge.conf", &backend);
    assert_eq!(count_admitted(&nginx, "/", 250), 201);
    let get_monitor_status = |secret| {
        nginx
            .send(&Request::get("/").header("X-Monitor", secret))
            .status
    };
    assert_eq!(["1", "change-me"].map(get_monitor_status), [429, 200]);
}

#[test]
fn drop_in_example_rejects_sixth_login_with_503() {
    let backend = Backend::start_ok();
    let (_clock, nginx) = start_example("drop-in.conf", &backend);
    assert_eq!(
        collect_statuses(&nginx, "/login", 6),
        [200, 200, 200, 200, 200, 503]
    );
}

#[test]
fn keyed_examples_handle_duplicate_and_missing_key_headers() {
    let backend = Backend::start_ok();
    for name in ["api.conf", "fleet.conf"] {
        let nginx = Config::from_example(name, backend.addr()).start();
        let request = Request::get("/v1/").header("X-Api-Key", "alice");
        assert_eq!(nginx.send(&request.header("X-Api-Key", "1")).status, 400);
        assert_eq!(
            nginx.get("/v1/").parse_integer_header(LIMIT_HEADER),
            100,
            "{name}"
        );
    }
}
