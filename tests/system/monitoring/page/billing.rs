//! A billing zone's customers on the page.

use std::time::Duration;

use testbed::FakeClock;

use super::*;
use crate::command::run_command;

const CUSTOMER_NAMES: &str = "$$('#customers bdi').map((name) => name.innerText)";

/// Each customer is a label, a plan and a usage.
fn open_site(browser: &Browser, clock: &FakeClock, customers: &[(&str, u64, u64)]) -> Nginx {
    let nginx = build_site_config(
        "origin_limit_zone $arg_key zone=month:1m quota=$arg_plan default=10 period=month overage=50%
                           label=$http_x_name tier=origin;
         origin_limit_zone $origin_limit_addr zone=shield:1m quota=4000r/m;",
        "location / { origin_limit zone=shield; origin_limit zone=month cost=$arg_cost; empty_gif; }",
    )
    .clock(clock)
    .start();
    for (index, (label, plan, used)) in customers.iter().enumerate() {
        let request = Request::get(format!("/?key={index}&plan={plan}&cost={used}"));
        assert_eq!(nginx.send(&request.header("X-Name", label)).status, 200);
    }
    open_page(browser, &get_page_url(&nginx));
    browser.wait_for_text("#customers", "as of");
    nginx
}

#[test]
fn ranks_customers_by_share_and_searches_them() {
    let (browser, clock) = (&*SharedBrowser::acquire(), FakeClock::create_frozen());
    let customers = [
        ("globex", 1_000_000, 412_000),
        ("acme", 10_000, 11_500),
        ("initech", 1_000, 860),
    ];
    let _nginx = open_site(browser, &clock, &customers);
    assert_eq!(
        evaluate(browser, CUSTOMER_NAMES),
        json!(["acme", "initech", "globex"])
    );
    browser.wait_for_text("#customers li", "115% 11,500 of 10,000, 1,500 overage");
    browser.save_screenshot("billing-desktop");
    browser.resize(PHONE_SIZE.0, PHONE_SIZE.1);
    assert_no_horizontal_overflow(browser);
    browser.type_into("#customer-search", "GLOB");
    wait_until("one match", || {
        evaluate(browser, CUSTOMER_NAMES) == json!(["globex"])
    });
    browser.save_screenshot("billing-phone");
}

#[test]
fn repeated_credit_after_a_lost_response_is_added_once() {
    let (browser, clock) = (&*SharedBrowser::acquire(), FakeClock::create_frozen());
    let _nginx = open_site(browser, &clock, &[("acme", 100, 100)]);
    lose_first_response_to(browser, "credit");
    tab_to(browser, "[aria-label='Credit acme']");
    for expected_text in [
        "Outcome unknown",
        "The earlier attempt had added this credit",
        "Added a credit of 50.",
    ] {
        browser.press_keys("\n50\n");
        browser.wait_for_text("#answer", expected_text);
    }
    browser.wait_for_text("#customers", "50% 100 of 100 + 100 credit");
}

#[test]
fn downloads_the_same_csv_as_the_command() {
    let (browser, clock) = (&*SharedBrowser::acquire(), FakeClock::create_frozen());
    let customers = [
        ("=1+1", 10, 12),
        ("Zoë, \"Z\"; -2", 10, 1),
        ("a\tb\u{202e}", 10, 3),
    ];
    let nginx = open_site(browser, &clock, &customers);
    clock.advance(Duration::from_hours(31 * 24));
    browser.click("#period option[value=previous]");
    browser.execute_script("URL.createObjectURL = (blob) => ((window.savedFile = blob), 'about:blank'); HTMLAnchorElement.prototype.click = () => {}");
    browser.click("#download");
    browser.wait_for_text("#download-state", "Saved 3 rows as month-previous-");
    let url = get_page_url(&nginx);
    let export = run_command(
        &["export", &url, "--zone", "month", "--period", "previous"],
        b"",
    );
    assert_eq!(evaluate(browser, "savedFile.text()"), export.stdout);
}
