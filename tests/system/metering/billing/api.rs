//! The actions `usage`, `credit` and `set_usage`.

use super::*;

const PLANS: &str = "quota=$arg_plan default=10 anchor=$arg_day";

#[test]
fn lists_the_current_and_the_previous_period_of_each_key() {
    run_in_each_store(PLANS, |nginx, api_node, clock| {
        send_request(nginx, "key=a&label=acme&plan=100&day=20&cost=70");
        send_request(nginx, "key=g&label=globex&plan=unlimited&cost=1&final=5000");
        send_request(nginx, "key=i&label=initech&cost=1&final=14");
        let fields = "label start end limit credit used overage";
        let march_rows = json!([
            [
                "acme",
                "2030-02-20T00:00:00Z",
                "2030-03-20T00:00:00Z",
                100,
                0,
                70,
                0
            ],
            [
                "globex",
                "2030-03-01T00:00:00Z",
                "2030-04-01T00:00:00Z",
                null,
                0,
                5000,
                0
            ],
            [
                "initech",
                "2030-03-01T00:00:00Z",
                "2030-04-01T00:00:00Z",
                10,
                0,
                14,
                4
            ],
        ]);
        wait_for_rows(api_node, "current", fields, march_rows.clone());
        wait_for_rows(api_node, "previous", fields, json!([]));
        let lookup = call_api(api_node, "lookup", json!({"key": "a", "cost": 30}));
        assert_eq!(
            select_fields(&lookup, "limit remaining passes unknown"),
            json!([100, 30, true, []])
        );
        assert_eq!(
            list_rows(api_node, json!({"search": "ACM"}))[0]["id"],
            lookup["id"]
        );

        advance_clock(clock, MONTH, [nginx, api_node]);
        send_request(nginx, "key=a&label=acme&plan=200&day=20&cost=3");
        wait_for_rows(
            api_node,
            "current",
            "limit used",
            json!([[200, 3], [null, 0], [10, 0]]),
        );
        wait_for_rows(api_node, "previous", fields, march_rows);
    });
}

#[test]
fn credit_is_added_once_and_ends_with_its_period() {
    run_in_each_store(PLANS, |nginx, api_node, clock| {
        assert_eq!(send_request(nginx, "key=a&plan=20&cost=20"), 200);
        for (node, idempotency_key, expected) in [
            (api_node, "one", [5, 5]),
            (nginx, "one", [0, 5]),
            (nginx, "two", [5, 10]),
            (api_node, "one", [0, 10]),
        ] {
            let response = call_api(
                node,
                "credit",
                json!({"key": "a", "amount": 5, "idempotency_key": idempotency_key}),
            );
            assert_eq!(select_fields(&response, "added credit"), json!(expected));
        }
        let response = nginx.get("/?key=a&plan=30&cost=19");
        assert_eq!(response.parse_integer_header("X-RateLimit-Remaining"), 1);
        assert_eq!(send_request(nginx, "key=a&plan=30&cost=2"), 429);
        wait_for_rows(
            api_node,
            "current",
            "limit credit used overage",
            json!([[30, 10, 39, 0]]),
        );
        advance_clock(clock, MONTH, [nginx, api_node]);
        wait_for_rows(api_node, "current", "credit", json!([[0]]));
    });
}

#[test]
fn repeated_credit_adds_nothing_after_redis_has_lost_its_data() {
    let redis = Redis::start();
    let nginx = build_config(Some(&redis.url()), "quota=100").start();
    let add_credit = |idempotency_key| {
        let fields = json!({"key": "a", "amount": 5, "idempotency_key": idempotency_key});
        select_fields(&call_api(&nginx, "credit", fields), "added credit")
    };
    assert_eq!(
        ["one", "two"].map(add_credit),
        [json!([5, 5]), json!([5, 10])]
    );
    redis.run_command("FLUSHALL");
    assert_eq!(add_credit("one"), json!([0, 10]));
    wait_for_rows(&nginx, "current", "credit", json!([[10]]));
}

#[test]
fn credit_admits_a_request_that_costs_more_than_the_plan() {
    run_in_each_store(PLANS, |nginx, api_node, _| {
        call_api(
            api_node,
            "credit",
            json!({"key": "a", "amount": 50, "idempotency_key": "prepaid"}),
        );
        let send_with_cost = |cost| send_request(nginx, &format!("key=a&plan=0&cost={cost}"));
        assert_eq!([30, 21, 20, 1].map(send_with_cost), [200, 429, 200, 429]);
    });
}

#[test]
fn set_usage_replaces_the_usage() {
    run_in_each_store("quota=100", |nginx, api_node, _| {
        send_request(nginx, "key=a&cost=10");
        let response = call_api(api_node, "set_usage", json!({"key": "a", "used": 95}));
        assert_eq!(
            select_fields(&response, "previously_used used limit"),
            json!([10, 95, 100])
        );
        assert_eq!(send_request(nginx, "key=a&cost=5"), 200);
        assert_eq!(send_request(nginx, "key=a"), 429);
        wait_for_rows(api_node, "current", "used", json!([[100]]));
    });
}

#[test]
fn rejects_invalid_calls_and_changes_nothing() {
    let nginx = build_config(None, "quota=100")
        .replace("server { listen @ADDR2@;", "origin_limit_zone all zone=window:64k quota=1r/s; server { listen @ADDR2@; location /read { origin_limit_api; }")
        .start();
    let valid_row = json!({"key": "a", "used": 1});
    for (action, query, expected_status, expected_message) in [
        ("usage", json!({"zone": "window"}), 409, "period="),
        (
            "set_usage",
            json!({"zone": "window", "key": "a", "used": 1}),
            409,
            "period=",
        ),
        (
            "usage",
            json!({"period": "last"}),
            400,
            "current or previous",
        ),
        ("usage", json!({"cursor": "x"}), 400, "cursor"),
        ("usage", json!({"cursor": "1.0"}), 409, "start again"),
        ("usage", json!({"key": "a"}), 400, "key is not allowed"),
        (
            "credit",
            json!({"key": "a", "amount": 5}),
            400,
            "idempotency_key",
        ),
        (
            "credit",
            json!({"key": "a", "amount": 0, "idempotency_key": "x"}),
            400,
            "above 0",
        ),
        (
            "credit",
            json!({"key": "a", "amount": u64::MAX, "idempotency_key": "x"}),
            400,
            "at most",
        ),
        ("set_usage", json!({"key": "a"}), 400, "needs used"),
        (
            "set_usage",
            json!({"key": "a", "used": u64::MAX}),
            400,
            "at most",
        ),
        (
            "set_usage",
            json!({"key": "a", "used": 1, "dry_run": true}),
            400,
            "dry_run",
        ),
        (
            "set_usage",
            json!({"rows": [valid_row, {"id": "x", "used": 1}]}),
            400,
            "rows[1]: id",
        ),
        (
            "set_usage",
            json!({"rows": vec![valid_row.clone(); 201]}),
            400,
            "at most 200",
        ),
        (
            "override",
            json!({"key": "a", "limit": "+5000", "for": "1d"}),
            400,
            "credit",
        ),
    ] {
        let response = try_call_api(&nginx, action, query);
        assert!(
            response.status == expected_status && response.text().contains(expected_message),
            "{action}: {}",
            response.text()
        );
    }
    for (query, expected_status) in [
        (json!({"action": "usage", "zone": "z"}), 200),
        (
            json!({"action": "set_usage", "zone": "z", "rows": [valid_row]}),
            403,
        ),
        (
            json!({"action": "credit", "zone": "z", "key": "a", "amount": 1, "idempotency_key": "x"}),
            403,
        ),
    ] {
        let request =
            Request::post("/read", query.to_string()).header("Content-Type", "application/json");
        assert_eq!(
            Connection::open(nginx.addr2()).send(&request).status,
            expected_status
        );
    }
    assert_eq!(list_rows(&nginx, json!({})), [Value::Null; 0]);
}

#[testbed::requires(lua)]
#[test]
fn unban_from_lua_keeps_the_usage() {
    let location = r#"location /unban { content_by_lua_block { ngx.print((require("resty.origin_limit").unban("z", "a"))) } }"#;
    let package_path = format!(
        "lua_package_path '{}/lua/?.lua;;';",
        testbed::project_root().display()
    );
    let nginx = build_config(
        None,
        &format!("quota=100; {}", package_path.trim_end_matches(';')),
    )
    .replace(
        "location = /usage",
        &format!("{location} location = /usage"),
    )
    .start();
    send_request(&nginx, "key=a&cost=10");
    call_api(&nginx, "ban", json!({"key": "a", "for": "1h"}));
    assert_eq!(nginx.get("/unban").text(), "true");
    let lookup = call_api(&nginx, "lookup", json!({"key": "a"}));
    assert_eq!(select_fields(&lookup, "used ban"), json!([10, null]));
}

#[test]
fn unban_keeps_the_usage() {
    let redis = Redis::start();
    for redis_url in [None, Some(redis.url())] {
        let nginx = build_config(redis_url.as_deref(), "quota=100").start();
        send_request(&nginx, "key=a&cost=99");
        call_api(&nginx, "ban", json!({"key": "a", "for": "1h"}));
        assert_eq!(call_api(&nginx, "unban", json!({"key": "a"}))["cleared"], 0);
        assert_eq!([(); 2].map(|()| send_request(&nginx, "key=a")), [200, 429]);
    }
}
