//! The lists of the heaviest keys, of bans and of overrides.

use super::*;

fn open_site(browser: &Browser, limit_parameters: &str) -> Nginx {
    let nginx = build_site_config(
        "origin_limit_zone $arg_key zone=api:1m quota=1r/h label=$arg_key;",
        &format!("location / {{ origin_limit zone=api {limit_parameters}; empty_gif; }}"),
    )
    .start();
    open_page(browser, &get_page_url(&nginx));
    nginx
}

fn ban_key(nginx: &Nginx, key: &str) {
    send_requests(nginx, &format!("/?key={key}"), 2);
    let query = json!({"action": "ban", "zone": "api", "key": key, "for": "1h"});
    assert_eq!(
        send_to_api(nginx, &build_json_post("/status", query)).status,
        200
    );
}

#[test]
fn names_the_zone_and_marks_banned_keys_and_dry_runs() {
    let browser = &*SharedBrowser::acquire();
    let nginx = open_site(browser, "dry_run");
    ban_key(&nginx, "scraper");
    browser.wait_for_text("#key-lists", "Keys of api");
    let text = browser.wait_for_text("#refused", "banned");
    assert!(
        text.contains("in the last 8 to 12 s dry run: they passed scraper"),
        "{text}"
    );
}

#[test]
fn pages_and_searches_bans() {
    let browser = &*SharedBrowser::acquire();
    let nginx = open_site(browser, "");
    (0..25).for_each(|index| ban_key(&nginx, &format!("client{index}")));
    browser.wait_for_text("#bans", "Bans: 25");
    browser.click("#next-page");
    browser.wait_for_text("#lists", "First page");
    assert_eq!(evaluate(browser, "$$('#bans li:not(.removed)').length"), 5);
    browser.move_pointer_to_origin();
    browser.type_into("#ban-search", "CLIENT17");
    wait_until("one matching ban", || {
        evaluate(browser, "$$('#bans bdi').map((name) => name.innerText)") == json!(["client17"])
    });
}

#[test]
fn reordered_row_keeps_the_focus() {
    let browser = &*SharedBrowser::acquire();
    let nginx = open_site(browser, "");
    send_requests(&nginx, "/?key=first", 9);
    send_requests(&nginx, "/?key=second", 2);
    browser.wait_for_text("#refused", "second");
    tab_to(browser, "#refused [aria-label='Override second']");
    send_requests(&nginx, "/?key=second", 50);
    browser.wait_for_text("#refused li", "second");
    browser.press_keys("\n500\n");
    wait_for_state(browser, "The override is set. second in api");
    browser.wait_for_text("#overrides", "limit 500");
    click_and_confirm(browser, "#overrides [data-action=end-override]");
    browser.wait_for_text("#overrides", "Overrides: 0");
}

#[test]
fn rows_under_the_pointer_keep_their_positions() {
    let browser = &*SharedBrowser::acquire();
    let nginx = open_site(browser, "");
    send_requests(&nginx, "/?key=first", 2);
    browser.wait_for_text("#refused", "first");
    browser.click("#refused .name");
    send_requests(&nginx, "/?key=second", 50);
    browser.wait_for_text("#refused", "second");
    browser.wait_for_text("#refused li", "first");
    browser.move_pointer_to_origin();
    browser.wait_for_text("#refused li", "second");
}
