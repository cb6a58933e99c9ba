//! The page's handling of markup in client input, and of other origins.

use super::*;

const XSS_PAYLOAD: &str = "<img/src=x/onerror=window.ran=1>";

#[test]
fn escapes_names_and_keys() {
    let browser = &*SharedBrowser::acquire();
    let nginx = build_site_config(
        &format!(
            "origin_limit_zone {XSS_PAYLOAD} zone={XSS_PAYLOAD}:64k rate=1r/m ban=1h label=$http_x_name;"
        ),
        &format!("location / {{ origin_limit zone={XSS_PAYLOAD}; empty_gif; }}"),
    )
    .start();
    browser.open(&get_page_url(&nginx));
    browser.wait_for_text("#zones h2", XSS_PAYLOAD);
    nginx.collect_statuses(&Request::get("/").header("X-Name", XSS_PAYLOAD), 2);
    browser.wait_for_text("#bans", XSS_PAYLOAD);
    browser.click("#bans [data-action=unban]");
    browser.wait_for_text("#question", &format!("{XSS_PAYLOAD} in {XSS_PAYLOAD}"));
    browser.click("#cancel");
    browser.type_into("#key", XSS_PAYLOAD);
    browser.click("#look");
    browser.wait_for_text("#answer", &format!("\"{XSS_PAYLOAD}\" in {XSS_PAYLOAD}"));
    assert_eq!(
        browser.execute_script("return [document.images.length, window.ran]"),
        json!([0, null])
    );
}

#[test]
fn blocks_cross_site_requests() {
    let browser = &*SharedBrowser::acquire();
    let nginx = build_one_zone_config("").start();
    send_requests(&nginx, "/?key=a", 3);
    let other = Backend::start(|_| BackendResponse::ok().header("Content-Type", "text/html"));
    browser.open(&format!("http://{}/", other.addr()));
    let outcomes = browser.execute_script(&format!(
        r#"const [url, body] = ["{}", '{{"action":"reset","zone":"api","key":"a"}}'];
           return Promise.allSettled([
               fetch(url + "?format=json"),
               fetch(url, {{method: "POST", body, headers: {{"Content-Type": "application/json"}}}}),
               fetch(url, {{method: "POST", body, mode: "no-cors"}}),
           ]).then(calls => calls.map(call => call.status));"#,
        get_page_url(&nginx)
    ));
    assert_eq!(outcomes, json!(["rejected", "rejected", "rejected"]));
    assert_eq!(nginx.get("/?key=a").status, 429);

    browser.open(&format!(
        "http://rebound.test:{}/status?format=json",
        nginx.addr3().port()
    ));
    browser.wait_for_text("body", "the host must be localhost");
}
