//! A billing zone keeps the rows of its customers through a flood of other keys.

use testbed::Connection;

use super::*;
use crate::bans::{build_custom_site_config, call_api};

/// Every request is charged. The backend answers with the status in the path.
fn build_config(backend: &Backend, parameters: &str) -> Config {
    let backend = backend.addr();
    let server = format!(
        "location = /invented {{ origin_limit zone=api; return 401; }}
         location = /customer {{ origin_limit zone=api; return 204; }}
         location /location/ {{ origin_limit zone=api; proxy_pass http://{backend}; }}
         location /gate/ {{ proxy_pass http://gated; }}"
    );
    build_custom_site_config(
        &format!("upstream gated {{ server {backend}; origin_limit zone=api; }}"),
        &format!("quota=$arg_plan default=5 period=month tier=origin label=$arg_name {parameters}"),
        &server,
    )
    .set("SIZE", "32k")
}

fn start_backend() -> Backend {
    Backend::start(|request| {
        let status = request.target.split(['/', '?']).nth(2).unwrap();
        BackendResponse::status(status.parse().unwrap())
    })
}

fn send_keys(nginx: &Nginx, path: &str, key_count: usize, expected_status: u16) {
    let requests = Vec::from_iter(
        (0..key_count).map(|index| Request::get(format!("{path}?key={path}{index}&name=n{index}"))),
    );
    for requests in requests.chunks(200) {
        let responses = nginx.connect().send_pipelined(requests);
        assert!(
            responses
                .iter()
                .all(|response| response.status == expected_status)
        );
    }
}

fn get_zone_field(nginx: &Nginx, name: &str) -> usize {
    let status = Connection::open(nginx.addr2()).send(&Request::get("/status?format=json"));
    status.json()["zones"][0][name].as_u64().unwrap() as usize
}

fn look_up_usage(nginx: &Nginx, key: &str) -> Value {
    call_api(nginx, "lookup", json!({"key": key}))["used"].take()
}

#[test]
fn keeps_only_keys_with_successful_response_through_flood() {
    let backend = start_backend();
    let mut nginx = build_config(&backend, "state=api.state").start();
    let statuses = [101, 200, 206, 304, 302, 403, 500];
    let list_keys = || {
        ["location", "gate"]
            .into_iter()
            .flat_map(|path| statuses.map(|status| (path, status)))
    };
    for (path, status) in list_keys() {
        let request = Request::get(format!("/{path}/{status}?key={path}{status}"));
        assert_eq!(
            nginx.send(&request.header("Upgrade", "websocket")).status,
            status
        );
    }
    nginx.restart();
    send_keys(&nginx, "/invented", 12_000, 401);
    for (path, status) in list_keys() {
        let expected_usage = u64::from(statuses[..4].contains(&status));
        assert_eq!(
            look_up_usage(&nginx, &format!("{path}{status}")),
            expected_usage,
            "{path} {status}"
        );
    }
    assert_eq!(get_zone_field(&nginx, "retained_keys"), 8);
    assert_eq!(get_zone_field(&nginx, "lost_rows"), 0);
    assert!(nginx.find_log_lines("80%").is_empty());
}

#[test]
fn warns_at_80_percent_and_logs_each_loss_of_full_zone() {
    let backend = start_backend();
    let nginx = build_config(&backend, "").start();
    nginx.allow_log_message("origin_limit zone \"api\"");
    let capacity = get_zone_field(&nginx, "capacity");
    send_keys(&nginx, "/customer", capacity * 81 / 100, 204);
    assert!(
        nginx
            .wait_for_log("80% or more")
            .contains(&format!("capacity of {capacity}"))
    );

    // The capacity is two thirds of the rows, rounded down.
    send_keys(&nginx, "/customer", capacity * 3 / 2 + 300, 204);
    assert_eq!(
        collect_statuses(&nginx, "/customer?key=new", 6),
        [204, 204, 204, 204, 204, 429]
    );
    let loss_count = get_zone_field(&nginx, "lost_rows");
    assert!((300..=301).contains(&loss_count), "{loss_count}");
    wait_until("each loss to be logged", || {
        nginx.find_log_lines("has lost the usage").len() == loss_count
    });
    assert!(
        nginx
            .wait_for_log("has lost the usage")
            .contains("label \"n")
    );
    assert_eq!(look_up_usage(&nginx, "/customer0"), 2);
    assert_eq!(nginx.find_log_lines("80% or more").len(), 1);
}

#[test]
fn counts_unlimited_key_without_quota_headers() {
    for store in Store::create_all() {
        let zone = "origin_limit_zone $arg_key zone=z:1m quota=$arg_plan default=1 period=month tier=origin @STORE@;";
        let nginx =
            (store.build_config(zone, "location / { origin_limit zone=z; empty_gif; }")).start();
        for _ in 0..3 {
            let response = nginx.get("/?key=a&plan=unlimited");
            assert_eq!(
                (response.status, response.header(REMAINING_HEADER)),
                (200, None)
            );
        }
        assert_eq!(get_usage(&nginx, "key=a&plan=unlimited"), Value::Null);
        wait_for_usage(&nginx, "a", 3);
    }
}
