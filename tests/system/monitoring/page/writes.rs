//! Bans, overrides and resets on the page.

use super::*;

/// Returns a node on which the key `alice` has used its quota of 3.
fn open_site_with_spent_key(browser: &Browser) -> Nginx {
    let nginx = build_one_zone_config("location /read { origin_limit_api; }").start();
    send_requests(&nginx, "/?key=alice", 4);
    open_page(browser, &get_page_url(&nginx));
    browser.type_into("#key", "alice");
    nginx
}

#[test]
fn double_click_on_reset_confirms_and_writes_once() {
    let browser = &*SharedBrowser::acquire();
    let nginx = open_site_with_spent_key(browser);
    browser.double_click("#forget");
    browser.wait_for_text(
        "dialog[open]",
        "Erase the usage of \"alice\" in api? This cannot be undone.",
    );
    assert!(!is_focused(browser, "#proceed"));
    assert_eq!(nginx.get("/?key=alice").status, 429);
    browser.double_click("#proceed");
    wait_for_state(
        browser,
        "Erased a usage of 3. \"alice\" in api, on this node: its next request would pass. 0 of 3 used",
    );
    assert_eq!(nginx.find_log_lines("reset a key").len(), 1);
}

#[test]
fn bans_the_client_of_a_pasted_id() {
    let browser = &*SharedBrowser::acquire();
    let nginx = build_one_zone_config("").start();
    send_requests(&nginx, "/?key=alice", 1);
    let id = call_api(&nginx, "lookup", "api", "alice").json()["id"].take();
    open_page(browser, &get_page_url(&nginx));
    browser.type_into("#key", id.as_str().unwrap());
    click_and_confirm(browser, "#ban");
    assert_eq!(wait_for_state(browser, "because it is banned"), "bad");
    assert_eq!(nginx.get("/?key=alice").status, 429);
}

#[test]
fn reports_a_network_that_is_not_one_key() {
    let browser = &*SharedBrowser::acquire();
    let nginx = build_site_config(
        "origin_limit_zone $origin_limit_addr zone=api:1m quota=3r/h;",
        "",
    )
    .start();
    open_page(browser, &get_page_url(&nginx));
    browser.type_into("#key", "198.51.100.0/24");
    click_and_confirm(browser, "#ban");
    wait_for_state(browser, "Nothing was changed: a /24 is not one key");
    assert_eq!(get_status(&nginx)["zones"][0]["bans"], 0);
}

#[test]
fn rejects_an_override_with_a_sign() {
    let browser = &*SharedBrowser::acquire();
    let _nginx = open_site_with_spent_key(browser);
    browser.click("#override");
    browser.wait_for_text("dialog[open]", "New limit per hour");
    browser.type_into("#limit", "+5000\n");
    assert_eq!(evaluate(browser, "$('dialog').open"), true);
    browser.type_into("#limit", "5000\n");
    wait_for_state(browser, "3 of 5,000 used");
}

#[test]
fn shows_stored_state_after_lost_response() {
    let browser = &*SharedBrowser::acquire();
    let _nginx = open_site_with_spent_key(browser);
    lose_first_response_to(browser, "reset");
    click_and_confirm(browser, "#forget");
    browser.wait_for_text("#answer", "Outcome unknown");
    wait_for_state(browser, "0 of 3 used");
}

#[test]
fn reset_in_an_outage_is_pending_and_then_applied() {
    let (browser, redis, backend) = (
        &*SharedBrowser::acquire(),
        Redis::start(),
        Backend::start_ok(),
    );
    let nginx = build_full_config(&redis, &backend)
        .replace("timeout=5s", "timeout=500ms")
        .start();
    send_requests(&nginx, "/api?key=alice", 3);
    open_page(browser, &get_page_url(&nginx));
    redis.suspend();
    browser.wait_for_text("#problems", "Redis main is down");
    browser.type_into("#key", "alice");
    click_and_confirm(browser, "#forget");
    browser.wait_for_text("#answer", "The other nodes follow when Redis is back");
    redis.resume();
    let text = browser.wait_for_text("#answer", "across the fleet");
    assert!(text.contains("would pass. 0 of 3 used"), "{text}");
}

#[test]
fn offers_no_write_without_write_access() {
    let browser = &*SharedBrowser::acquire();
    let nginx = open_site_with_spent_key(browser);
    assert_eq!(
        list_visible_ids(browser, "#lookup button"),
        json!(["look", "ban", "override", "forget"])
    );
    open_page(browser, &nginx.url("/read"));
    browser.wait_for_text("#admitted li", "Look up");
    assert_eq!(list_visible_ids(browser, "#lookup button"), json!(["look"]));
    assert_eq!(evaluate(browser, "$$('#admitted li button').length"), 1);
}

#[test]
fn accepts_a_token_with_a_space_and_non_ascii_letters() {
    let (browser, token) = (&*SharedBrowser::acquire(), "correct horse é battery");
    let nginx = build_one_zone_config(
        "location /admin { origin_limit_api write=on token_file=@DIR@/token; }",
    )
    .file("token", token)
    .start();
    open_page(browser, &nginx.url("/admin"));
    browser.wait_for_text("#token-reason", "Enter the token");
    assert_eq!(list_visible_ids(browser, "#lookup button"), json!(["look"]));
    tab_to(browser, "#token");
    browser.press_keys("wrong\n");
    browser.wait_for_text("#token-reason", "That token is wrong");
    browser.press_keys(&format!("{token}\n"));
    browser.wait_for_text("#lookup", "Ban");
}

#[test]
fn keyboard_ban_on_one_node_is_lifted_on_another() {
    let (browser, redis) = (&*SharedBrowser::acquire(), Redis::start());
    let config = build_site_config(
        &format!(
            "origin_limit_redis main {} timeout=5s;
             origin_limit_zone $arg_key zone=api:1m quota=5r/m tier=origin redis=main label=$arg_key;",
            redis.url()
        ),
        "location / { origin_limit zone=api; empty_gif; }",
    );
    let [first_node, second_node] = [(); 2].map(|()| config.clone().start());
    send_requests(&first_node, "/?key=scraper", 6);
    open_page(browser, &get_page_url(&first_node));
    browser.wait_for_text("#refused", "scraper");
    tab_to(browser, "#refused [aria-label='Ban scraper']");
    browser.press_keys("\n\x1b");
    assert_eq!(get_status(&first_node)["zones"][0]["bans"], 0);
    browser.press_keys("\n\n");
    wait_for_state(
        browser,
        "scraper in api, across the fleet: its next request would be refused, because it is banned",
    );

    open_page(browser, &get_page_url(&second_node));
    browser.wait_for_text("#bans", "manual, ");
    tab_to(browser, "#bans [data-action=unban]");
    browser.press_keys("\n\n");
    wait_for_state(browser, "The ban is lifted. Erased a usage of 5.");
    browser.wait_for_text("#bans", "None.");
    assert!(is_focused(browser, "#bans"));
    wait_until("the first node to lift the ban", || {
        first_node.get("/?key=scraper").status == 200
    });
}
