//! The state of one key on the page.

use testbed::FakeClock;

use super::*;

fn start_plans_site() -> Nginx {
    build_site_config(
        "origin_limit_zone $arg_key zone=api:1m rate=$arg_plan default=100r/s label=$arg_key;",
        "location / { origin_limit zone=api; empty_gif; }",
    )
    .start()
}

#[test]
fn refreshes_a_lookup_and_removes_it_with_its_zone() {
    let browser = &*SharedBrowser::acquire();
    let nginx = build_site_config(
        "origin_limit_zone $arg_key zone=api:1m quota=3r/h; origin_limit_zone $arg_key zone=other:1m quota=3r/h;",
        "location / { origin_limit zone=api; empty_gif; }",
    )
    .start();
    open_page(browser, &get_page_url(&nginx));
    look_up_key(browser, "alice ");
    assert_eq!(wait_for_state(browser, "Nothing is counted"), "plain");
    send_requests(&nginx, "/?key=alice", 1);
    assert_eq!(
        wait_for_state(browser, "would pass. 1 of 3 used, 2 left"),
        "good"
    );
    send_requests(&nginx, "/?key=alice", 2);
    assert_eq!(
        wait_for_state(browser, "because it is over its limit. It can retry in"),
        "bad"
    );
    select_zone(browser, "other");
    assert_eq!(evaluate(browser, "$('#answer').innerText"), "");
}

#[test]
fn prompts_for_plan_in_zone_unit() {
    let browser = &*SharedBrowser::acquire();
    let nginx = start_plans_site();
    assert_eq!(
        send_requests(&nginx, "/?key=alice&plan=2r/h", 2),
        [200, 429]
    );
    open_page(browser, &get_page_url(&nginx));
    look_up_key(browser, "alice");
    assert_eq!(wait_for_state(browser, "enter its plan below"), "warn");
    browser.wait_for_text("#parameters", "Plan per second, or a rate such as 2r/m");
    assert_eq!(
        list_visible_ids(browser, "#parameters input"),
        json!(["quota"])
    );
    browser.type_into("#quota", "2r/h\n");
    assert_eq!(wait_for_state(browser, "over its limit"), "bad");
    browser.type_into("#quota", "0\n");
    assert_eq!(
        wait_for_state(browser, "costs more than its whole limit"),
        "bad"
    );
    browser.type_into("#key", "bob");
    assert_eq!(evaluate(browser, "$('#quota').value"), "");
}

#[test]
fn applies_the_entered_plan_to_one_row_only() {
    let browser = &*SharedBrowser::acquire();
    let nginx = start_plans_site();
    for key in ["alice", "bob"] {
        send_requests(&nginx, &format!("/?key={key}&plan=2r/h"), 2);
    }
    open_page(browser, &get_page_url(&nginx));
    browser.wait_for_text("#refused", "alice");
    browser.type_into("#quota", "2r/h");
    for _ in 0..2 {
        browser.click("#refused [aria-label='Look up alice']");
        assert_eq!(
            wait_for_state(browser, "alice in api, on this node: its next request"),
            "bad"
        );
    }
    browser.click("#refused [aria-label='Look up bob']");
    wait_for_state(browser, "bob in api, on this node: enter its plan");
}

#[test]
fn prompts_for_burst_if_locations_differ() {
    let (browser, clock) = (&*SharedBrowser::acquire(), FakeClock::create_frozen());
    let nginx = build_site_config(
        "origin_limit_zone $arg_key zone=api:1m rate=1r/m;",
        "location /small { origin_limit zone=api burst=1 nodelay; empty_gif; }
         location /large { origin_limit zone=api burst=9 nodelay; empty_gif; }",
    )
    .clock(&clock)
    .start();
    assert_eq!(send_requests(&nginx, "/small?key=a", 3), [200, 200, 429]);
    open_page(browser, &get_page_url(&nginx));
    look_up_key(browser, "a");
    assert_eq!(wait_for_state(browser, "enter its burst below"), "warn");
    browser.type_into("#burst", "1\n");
    assert_eq!(
        wait_for_state(browser, "It can retry in 1 min. 2 of 2 used"),
        "bad"
    );
}

#[test]
fn shows_a_refusal_by_the_fallback_share() {
    let (browser, mut redis) = (&*SharedBrowser::acquire(), Redis::start());
    let nginx = build_site_config(
        &format!(
            "origin_limit_redis main {} nodes=4;
             origin_limit_zone $arg_key zone=api:1m quota=8r/h tier=origin redis=main;",
            redis.url()
        ),
        "location / { origin_limit zone=api; empty_gif; }",
    )
    .start();
    redis.kill();
    open_page(browser, &get_page_url(&nginx));
    browser.wait_for_text("#services", "down: on fallback");
    assert_eq!(send_requests(&nginx, "/?key=a", 3), [200, 200, 429]);
    look_up_key(browser, "a");
    assert_eq!(
        wait_for_state(browser, "this node has admitted its share"),
        "bad"
    );
}

#[test]
fn discards_the_late_response_to_an_earlier_lookup() {
    let browser = &*SharedBrowser::acquire();
    let nginx = build_one_zone_config("").start();
    send_requests(&nginx, "/?key=alice", 1);
    open_page(browser, &get_page_url(&nginx));
    browser.execute_script(
        "const originalFetch = fetch;
         window.fetch = async (url, options) => {
             const response = await originalFetch(url, options);
             if (options.body?.includes('slow')) await new Promise((resolve) => (window.release = resolve));
             return response;
         }",
    );
    look_up_key(browser, "slow");
    wait_for_state(browser, "waiting for an answer");
    wait_until("the slow response", || {
        evaluate(browser, "!!window.release") == true
    });
    look_up_key(browser, "alice");
    wait_for_state(browser, "1 of 3 used");
    let text = evaluate(
        browser,
        "release(), new Promise((resolve) => setTimeout(() => resolve($('#answer').innerText), 100))",
    );
    assert!(
        text.as_str().unwrap().starts_with("\"alice\" in api"),
        "{text}"
    );
}

#[test]
fn shows_remedy_after_network_error_and_recovers() {
    let browser = &*SharedBrowser::acquire();
    let mut nginx = build_one_zone_config("").start();
    send_requests(&nginx, "/?key=a", 1);
    open_page(browser, &get_page_url(&nginx));
    look_up_key(browser, "a");
    assert_eq!(wait_for_state(browser, "would pass"), "good");
    nginx.stop();
    assert_eq!(
        wait_for_state(browser, "Check that nginx is running"),
        "bad"
    );
    browser.wait_for_text("#connection", "out of date since");
    nginx.try_start().unwrap();
    browser.wait_for_text("#connection", "live");
    wait_for_state(browser, "Nothing is counted");
}

#[test]
fn keeps_a_removed_zone_selected() {
    let browser = &*SharedBrowser::acquire();
    let mut nginx = build_site_config(
        "@EXTRA@ origin_limit_zone $arg_key zone=api:1m quota=3r/h;",
        "",
    )
    .set(
        "EXTRA",
        "origin_limit_zone $arg_key zone=extra:1m quota=3r/h;",
    )
    .start();
    open_page(browser, &get_page_url(&nginx));
    browser.type_into("#key", "alice");
    nginx.set("EXTRA", "").reload();
    browser.wait_for_text("#zone", "extra (gone)");
    click_and_confirm(browser, "#forget");
    assert_eq!(
        wait_for_state(browser, "there is no such zone. Zone extra is gone"),
        "bad"
    );
    assert_eq!(nginx.find_log_lines("reset a key"), [""; 0]);
}
