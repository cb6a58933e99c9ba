//! The keys of the login and paid API recipes.

use testbed::{Backend, BackendResponse};

use super::*;

fn build_login(basic_token: &str) -> Request {
    Request::post("/login", "").header("Authorization", format!("Basic {basic_token}"))
}

#[test]
fn login_counts_every_variant_of_an_account_name_together() {
    let backend = Backend::start(|_| BackendResponse::status(401));
    let nginx = Config::from_example("login.conf", backend.addr()).start();
    // "dana:x", "Dana:x", "DANA:x" and "dana :x".
    for token in ["ZGFuYTp4", "RGFuYTp4", "REFOQTp4", "ZGFuYSA6eA=="] {
        nginx.collect_statuses(&build_login(token), 4);
    }
    assert_eq!(backend.request_count(), 5);
    // Requests for the password prompt spend only the limit of the address.
    assert_eq!(nginx.collect_statuses(&Request::get("/login"), 8), [401; 8]);
}

#[test]
fn login_counts_account_in_forms_and_json() {
    let backend = Backend::start(|_| BackendResponse::status(401));
    let nginx = Config::from_example("login.conf", backend.addr()).start();
    let large_json = json!({"a": "x".repeat(20_000), "email": "DANA"}).to_string();
    for body in ["email=dana&password=x", "Email=Dana+", &large_json] {
        nginx.collect_statuses(&Request::post("/login", body), 2);
    }
    assert_eq!(backend.request_count(), 5);
    assert_eq!(
        nginx.send(&Request::post("/login", "email=erin")).status,
        401
    );
}

#[test]
fn login_behind_a_proxy_names_realip() {
    let backend = Backend::start(|_| BackendResponse::status(401));
    let nginx = Config::from_example("login.conf", backend.addr()).start();
    let login = Request::get("/login").header("X-Forwarded-For", "192.0.2.1");
    assert_eq!(nginx.collect_statuses(&login, 25)[19..21], [401, 429]);
    assert_eq!(nginx.find_log_lines("realip module").len(), 1);
}

#[test]
fn paid_api_refuses_a_request_without_a_customer() {
    let backend = Backend::start_ok();
    let nginx = Config::from_example("paid-api.conf", backend.addr()).start();
    for path in ["/v1/items", "/usage"] {
        let response = nginx.get(path);
        assert_eq!(
            (response.status, response.json()),
            (403, json!({"error": "missing_key"}))
        );
    }
    assert_eq!(
        backend.request_count(),
        2,
        "only the accounts service is called"
    );
}

#[test]
fn paid_api_allows_the_preflight_of_a_put() {
    let backend = Backend::start_ok();
    let nginx = Config::from_example("paid-api.conf", backend.addr()).start();
    let preflight = Request::new("OPTIONS", "/v1/items")
        .header("Origin", "https://app.example.com")
        .header("Access-Control-Request-Method", "PUT");
    let response = nginx.send(&preflight);
    assert_eq!(response.status, 204);
    assert!(
        response
            .header("Access-Control-Allow-Methods")
            .unwrap()
            .contains("PUT")
    );
}
