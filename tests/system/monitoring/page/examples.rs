//! The page with the configurations in `nginx-conf/`.

use testbed::project_root;

use super::*;

/// Replaces an example's `listen`, to add a server before it.
const STATUS_SERVER: &str =
    "listen @ADDR2@; location = /status { origin_limit_api write=on; } } server { listen @ADDR@;";

fn open_example(browser: &Browser, name: &str, backend: &Backend) -> Nginx {
    let mut config = Config::from_example(name, backend.addr());
    let text = std::fs::read_to_string(project_root().join("nginx-conf").join(name)).unwrap();
    if !text.contains("origin_limit_api") {
        config = config.replace("listen @ADDR@;", STATUS_SERVER);
    }
    let nginx = config.start();
    nginx.send(&Request::get("/v1/").header("X-Api-Key", "alice"));
    open_page(browser, &format!("http://{}/status", nginx.addr2()));
    nginx
}

#[test]
fn bans_a_key_in_every_zone_of_every_example_by_keyboard() {
    let browser = &*SharedBrowser::acquire();
    let backend = Backend::start(|_| BackendResponse::ok().header("X-Customer", "acme"));
    let files = std::fs::read_dir(project_root().join("nginx-conf")).unwrap();
    let names = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    for name in names.filter(|name| name.ends_with(".conf")) {
        let nginx = open_example(browser, &name, &backend);
        let zones = evaluate(browser, "$$('#zone option').map(({value}) => value)");
        for zone in zones.as_array().unwrap().iter().filter_map(Value::as_str) {
            select_zone(browser, zone);
            browser.type_into("#key", "192.0.2.1\t\t\n");
            browser.wait_for_text("dialog[open]", &format!("Ban \"192.0.2.1\" in {zone}?"));
            browser.press_keys("\n");
            assert_eq!(
                wait_for_state(browser, "because it is banned"),
                "bad",
                "{name}: {zone}"
            );
        }
        for ((width, height), size_name) in [(PHONE_SIZE, "phone"), ((1280, 900), "desktop")] {
            browser.resize(width, height);
            assert_no_horizontal_overflow(browser);
            browser.save_screenshot(&format!("{name}-{size_name}"));
        }
        let resources =
            "[...new Set(performance.getEntriesByType('resource').map(({name}) => name))]";
        let expected_url = format!("http://{}/status?format=json", nginx.addr2());
        assert_eq!(evaluate(browser, resources), json!([expected_url]));
        assert_eq!(browser.take_console_errors(), json!([]), "{name}");
        browser.open("about:blank");
    }
}

#[test]
fn explains_refusals_of_a_paid_api_customer() {
    let browser = &*SharedBrowser::acquire();
    let backend = Backend::start(|_| {
        (BackendResponse::ok().header("X-Customer", "acme"))
            .header("X-Plan-Rate", "1r/h")
            .header("X-Plan-Burst", 1)
            .header("X-Plan-Month", 2)
            .header("X-Billing-Day", 17)
    });
    let nginx = open_example(browser, "paid-api.conf", &backend);
    assert_eq!(send_requests(&nginx, "/v1/", 2), [200, 429]);
    select_zone(browser, "month");
    look_up_key(browser, "acme");
    assert_eq!(wait_for_state(browser, "enter its overage below"), "warn");
    browser.type_into("#overage", "0\n");
    assert_eq!(
        wait_for_state(browser, "would be refused, because it is over its limit"),
        "bad"
    );

    select_zone(browser, "second");
    look_up_key(browser, "acme");
    assert_eq!(
        wait_for_state(browser, "enter its plan and burst below"),
        "warn"
    );
    browser.type_into("#quota", "1r/h\t1\n");
    assert_eq!(
        wait_for_state(browser, "2 of 2 used, 0 left. More is free in"),
        "bad"
    );
}
