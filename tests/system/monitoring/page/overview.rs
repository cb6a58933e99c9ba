//! The page's overview of a node: problems, rates and staleness.

use std::time::Duration;

use testbed::FakeClock;
use testbed::process::{Signal, send_signal};

use super::*;

#[test]
fn shows_the_realip_hint() {
    let browser = &*SharedBrowser::acquire();
    let nginx = build_site_config(
        "origin_limit_zone $origin_limit_addr zone=shield:64k quota=1r/h;",
        "location /api { origin_limit zone=shield; empty_gif; }",
    )
    .start();
    nginx.collect_statuses(
        &Request::get("/api").header("X-Forwarded-For", "192.0.2.1"),
        2,
    );
    open_page(browser, &get_page_url(&nginx));
    browser.wait_for_text("#problems", "Configure the realip module.");
}

#[test]
fn shows_problems_in_mobile_viewport() {
    let browser = &*SharedBrowser::acquire();
    let (mut redis, (backend, latch)) = (Redis::start(), Backend::start_blocking());
    let zones: String = (0..60)
        .map(|n| format!("origin_limit_zone $arg_key zone=zone{n}:64k quota=1r/h label=$arg_name;"))
        .collect();
    let nginx = build_site_config(
        &format!(
            "origin_limit_redis main {}; {zones}
             origin_limit_zone all zone=shared:64k quota=9r/s redis=main;
             origin_limit_zone all zone=slots:64k concurrency=1;
             upstream model {{ server {}; origin_limit zone=slots; origin_limit_queue 1 timeout=10m; }}",
            redis.url(),
            backend.addr()
        ),
        "location / { origin_limit zone=zone57; empty_gif; } location /hold { proxy_pass http://model; }",
    )
    .start();
    browser.resize(PHONE_SIZE.0, PHONE_SIZE.1);
    open_page(browser, &get_page_url(&nginx));
    redis.kill();
    let mut waiting = [(); 2].map(|()| nginx.connect());
    waiting
        .iter_mut()
        .for_each(|client| client.write(&Request::get("/hold")));
    let long = "W".repeat(64);
    wait_until("three problems", || {
        send_requests(&nginx, &format!("/?key={long}&name={long}"), 1);
        evaluate(browser, "$('#connection').textContent") == "live, 3 problems"
    });
    browser.wait_for_text(
        "#problems",
        "Redis main is down. This node decides without it. The queue of model is full: 1 of 1. Zone zone57 refuses",
    );
    let header =
        "[$('#connection').className, $('#problems').getBoundingClientRect().bottom < innerHeight]";
    assert_eq!(evaluate(browser, header), json!(["state bad", true]));
    latch.open();

    browser.click("#problems button");
    browser.wait_for_text("#refused", &long);
    browser.type_into("#key", &long);
    browser.click("#look");
    browser.wait_for_text("#answer", "1 of 1 used");
    browser.execute_script("scrollTo(0, 0)");
    browser.save_screenshot("phone");
    browser.click("#refused [data-action=override]");
    browser.save_screenshot("phone-dialog");
    assert_no_horizontal_overflow(browser);
}

#[test]
fn keeps_sixty_zones_reachable_without_layout_shift() {
    let browser = &*SharedBrowser::acquire();
    let format_per_zone = |template: &str| -> String {
        (0..60)
            .map(|index| template.replace('#', &index.to_string()))
            .collect()
    };
    let nginx = build_site_config(
        &format_per_zone("origin_limit_zone $arg_key zone=zone#:64k quota=1r/h;"),
        &format_per_zone("location /# { origin_limit zone=zone#; empty_gif; }"),
    )
    .start();
    open_page(browser, &get_page_url(&nginx));
    browser.wait_for_text("#bans", "None.");
    let button_positions =
        "$$('#lookup button, #zones button').map((button) => button.getBoundingClientRect().top)";
    let initial_positions = evaluate(browser, button_positions);
    wait_until("seven problems", || {
        (0..7).for_each(|index| _ = send_requests(&nginx, &format!("/{index}?key=a"), 2));
        evaluate(browser, "$$('#problems button').length") == 7
    });
    assert_eq!(evaluate(browser, button_positions), initial_positions);

    let connection_top = "scrollTo(0, 5000), $('#connection').getBoundingClientRect().top";
    assert!((0.0..60.0).contains(&evaluate(browser, connection_top).as_f64().unwrap()));
    browser.press_keys("\tZONE57");
    assert_eq!(
        evaluate(browser, "$$('.cards h2').map((title) => title.textContent)"),
        json!(["zone57"])
    );
    browser.press_keys("\n\n");
    browser.wait_for_text("#key-lists", "Keys of zone57");
    browser.type_into("#filter", "none such");
    browser.wait_for_text(".cards", "Nothing matches");
}

#[test]
fn cards_describe_zones_queues_and_redis() {
    let (browser, redis, backend) = (
        &*SharedBrowser::acquire(),
        Redis::start(),
        Backend::start_ok(),
    );
    let nginx = build_full_config(&redis, &backend).start();
    send_requests(&nginx, "/api?key=alice", 5);
    open_page(browser, &get_page_url(&nginx));
    let card = browser.wait_for_text("#zones .card", "2 in all");
    for text in [
        "api origin redis main",
        "quota of 3 per hour, by $arg_key",
        "3 in all",
        "keys 1 of",
    ] {
        assert!(card.contains(text), "{text:?} in {card:?}");
    }
    browser.wait_for_text("#zones", "adaptive limit 800 per second, 80%");
    browser.wait_for_text("#services", "capacity 0 of 5");
}

#[test]
fn shows_the_current_rate_after_an_idle_time() {
    let (browser, clock) = (&*SharedBrowser::acquire(), FakeClock::create_frozen());
    let nginx = build_one_zone_config("").clock(&clock).start();
    send_requests(&nginx, "/?key=a", 3);
    open_page(browser, &get_page_url(&nginx));
    let mut refusal_count = 0;
    for (index, new_refusal_count) in [0, 5, 5].into_iter().enumerate() {
        clock.advance(Duration::from_millis(2_500));
        send_requests(&nginx, "/?key=a", new_refusal_count);
        send_requests(&nginx, &format!("/?key=step{index}"), 1);
        refusal_count += new_refusal_count;
        browser.wait_for_text(".values .good", &format!("{} in all", 4 + index));
        browser.wait_for_text(".values .bad", &format!("{refusal_count} in all"));
    }
    browser.wait_for_text("#zones", "Rates over the last 5 s");
    browser.wait_for_text("#problems", "Zone api refuses 2/s");
}

#[test]
fn plots_low_rates_and_gaps_without_clearing_the_selection() {
    let browser = &*SharedBrowser::acquire();
    let clock = FakeClock::create_frozen();
    let nginx = build_one_zone_config("").clock(&clock).start();
    send_requests(&nginx, "/?key=a", 3);
    open_page(browser, &get_page_url(&nginx));
    browser.execute_script("getSelection().selectAllChildren(document.querySelector('.about'))");
    let mut refusals = 0;
    let mut refuse_after = |millis| {
        clock.advance(Duration::from_millis(millis));
        send_requests(&nginx, "/?key=a", 1);
        refusals += 1;
        browser.wait_for_text(".values .bad", &format!("{refusals} in all"))
    };
    for _ in 0..2 {
        assert!(refuse_after(2_500).contains("refused 0.4/s"));
    }
    assert_eq!(
        browser.execute_script("return String(getSelection())"),
        "quota of 3 per hour, by $arg_key"
    );

    let worker = nginx.worker_pids()[0];
    send_signal(worker, Signal::SIGSTOP);
    // The page's own timers measure this, so a slow machine delays both alike.
    let state = evaluate(
        browser,
        "new Promise((done) => setTimeout(() => done($('#connection').textContent), 3000))",
    );
    send_signal(worker, Signal::SIGCONT);
    assert!(
        state.as_str().unwrap().starts_with("out of date since "),
        "{state}"
    );
    refuse_after(11_000);
    refuse_after(1_000);
    let spans = "[...document.querySelectorAll('polyline.bad')].map(({points}) => Math.round(0.06 * (points[points.length - 1].x - points[0].x)))";
    assert_eq!(evaluate(browser, spans), json!([5, 1]));
    assert_eq!(evaluate(browser, "$('polyline.good')"), Value::Null);
    let mut fresh_keys = 0..;
    wait_until("a line for admissions", || {
        clock.advance(Duration::from_millis(10));
        send_requests(&nginx, &format!("/?key={}", fresh_keys.next().unwrap()), 1);
        evaluate(browser, "$('polyline.good') !== null") == true
    });
}
