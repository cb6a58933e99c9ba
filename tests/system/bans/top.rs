//! The `top` action, and key labels.

use std::net::Ipv4Addr;

use testbed::Connection;

use super::*;

fn extract_labels(list: &Value) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|row| row["label"].clone())
        .collect()
}

#[test]
fn lists_top_keys_by_id_and_accepts_id_in_actions() {
    let clock = FakeClock::create_frozen();
    let nginx = build_site_config("quota=3r/h")
        .workers(2)
        .clock(&clock)
        .start();
    for index in 0..30 {
        send_requests(&nginx, &format!("s3cret{index}"), 1);
    }
    send_requests(&nginx, "s3cret-heavy", 43);
    send_requests(&nginx, "s3cret-light", 7);
    clock.advance(10 * SECOND);
    nginx.reload();

    let top = call_api(&nginx, "top", json!({}));
    let get_id = |key| call_api(&nginx, "lookup", json!({"key": key}))["id"].take();
    let build_row = |key, per_second| json!({"id": get_id(key), "label": null, "per_second": per_second, "average_per_second": per_second, "banned": false});
    assert_eq!(
        top["refused"],
        json!([
            build_row("s3cret-heavy", 4.0),
            build_row("s3cret-light", 0.4)
        ])
    );
    assert_eq!(top["admitted"].as_array().unwrap().len(), 20);
    assert!(!top.to_string().contains("s3cret"));
    call_api(&nginx, "reset", json!({"id": top["refused"][0]["id"]}));
    assert_eq!(send_requests(&nginx, "s3cret-heavy", 1), [200]);

    clock.advance(80 * SECOND);
    assert_eq!(call_api(&nginx, "top", json!({}))["refused"], json!([]));
}

#[test]
fn omits_missing_and_ambiguous_keys() {
    let nginx = build_site_config("quota=3r/h empty_key=reject").start();
    assert_eq!(
        [nginx.get("/").status, nginx.get("/?key=a&key=b").status],
        [403, 400]
    );
    assert_eq!(call_api(&nginx, "top", json!({}))["refused"], json!([]));
}

#[test]
fn labels_address_keys_and_never_credentials() {
    let zone_keys = [
        "$origin_limit_addr",
        "$binary_remote_addr",
        "$remote_addr",
        "$network",
        "$client",
    ];
    let format_per_zone = |format_directive: fn(usize, &str) -> String| -> String {
        zone_keys
            .iter()
            .enumerate()
            .map(|(index, key)| format_directive(index, key))
            .collect()
    };
    let http = format_per_zone(|index, key| {
        format!("origin_limit_zone {key} zone=z{index}:64k quota=9r/m;")
    });
    let limits = format_per_zone(|index, _| format!("origin_limit zone=z{index};"));
    let nginx = build_custom_site_config(
        &format!("origin_limit_key $client header=X-Api-Key; origin_limit_key $network address ipv4=24; {http}"),
        "quota=1r/s",
        &format!("location /all {{ {limits} empty_gif; }}"),
    )
    .start();
    let mut client = Connection::open_from(Ipv4Addr::new(127, 0, 0, 9), nginx.addr());
    for _ in 0..2 {
        client.send(&Request::get("/all"));
    }
    client.send(&Request::get("/all").header("X-Api-Key", "192.0.2.1"));
    let address_labels = json!(["127.0.0.9"]);
    let expected = [
        &address_labels,
        &address_labels,
        &address_labels,
        &json!(["127.0.0.0/24"]),
        &json!(["127.0.0.9", null]),
    ];
    for (index, expected) in expected.into_iter().enumerate() {
        let top = call_api(&nginx, "top", json!({"zone": format!("z{index}")}));
        assert_eq!(
            &extract_labels(&top["admitted"]),
            expected,
            "{}",
            zone_keys[index]
        );
    }
    let ban_response = call_api(
        &nginx,
        "ban",
        json!({"zone": "z1", "key": "2001:DB8::1", "for": "1m"}),
    );
    assert_eq!(ban_response["label"], "2001:db8::1");
}

#[test]
fn truncates_and_escapes_label_in_json_and_log() {
    let nginx = build_site_config("quota=1r/h ban=1h label=user:$http_x_name").start();
    let name = [b"\"\\\x1b[2J\xff", "\u{202e}é".repeat(40).as_bytes()].concat();
    nginx.collect_statuses(&Request::get("/?key=a").header("X-Name", name), 2);
    let expected = format!("user:\"\\\x1b[2J\u{fffd}{}", "\u{202e}é".repeat(10));
    assert_eq!(
        extract_labels(&call_api(&nginx, "top", json!({}))["refused"]),
        json!([expected])
    );
    assert_eq!(list_bans(&nginx)[0]["label"], expected);
    let line = nginx.wait_for_log("banned a key");
    assert!(
        line.contains(r#"label "user:\"\\\u{1b}[2J"#) && !line.contains(['\x1b', '\u{202e}']),
        "{line}"
    );
}

#[test]
fn labels_ban_from_earlier_or_later_request() {
    let nginx = build_site_config("quota=9r/h label=$arg_name").start();
    nginx.get("/?key=a&name=Acme");
    assert_eq!(
        call_api(&nginx, "ban", json!({"key": "a", "for": "1m"}))["label"],
        "Acme"
    );
    assert_eq!(
        call_api(&nginx, "ban", json!({"key": "b", "for": "1m"}))["label"],
        Value::Null
    );
    nginx.get("/?key=b&name=Bolt");
    assert!(list_bans(&nginx).iter().any(|ban| ban["label"] == "Bolt"));
}

#[test]
fn evaluates_label_without_changing_captures_or_caching_maps() {
    let backend =
        testbed::Backend::start(|_| testbed::BackendResponse::ok().header("X-User", "alice"));
    let nginx = build_custom_site_config(
        "map $http_x_name $name { ~^(.)(.*)$ $2; }
         map $user $account { default $user; }",
        "quota=9r/h label=$name$account",
        &format!(
            "location ~ ^/capture/(.*)$ {{ origin_limit zone=api; proxy_pass http://{0}/$1; }}
             location /late {{
                 origin_limit zone=api;
                 auth_request /auth;
                 auth_request_set $user $upstream_http_x_user;
                 add_header X-Account $account;
                 empty_gif;
             }}
             location = /auth {{ proxy_pass http://{0}; }}",
            backend.addr()
        ),
    )
    .start();
    nginx.send(&Request::get("/capture/right?key=a").header("X-Name", "xwrong"));
    assert_eq!(backend.get_received_requests()[0].target, "/right");
    assert_eq!(
        extract_labels(&call_api(&nginx, "top", json!({}))["admitted"]),
        json!(["wrong"])
    );
    assert_eq!(nginx.get("/late?key=b").header("X-Account"), Some("alice"));
}

#[testbed::requires(lua)]
#[test]
fn labels_binary_lua_key_only_if_it_equals_client_address() {
    let nginx = build_custom_site_config(
        &format!(
            "lua_package_path '{}/lua/?.lua;;'; origin_limit_zone $binary_remote_addr zone=binary:64k quota=9r/h;",
            testbed::project_root().display()
        ),
        "quota=9r/h",
        r#"location /lua { content_by_lua_block {
             local limits = require "resty.origin_limit"
             for _, key in ipairs { ngx.var.binary_remote_addr, ngx.var.binary_remote_addr, "s3cret0123456789" } do
                 limits.incoming("binary", key)
             end
             ngx.say(limits.ban("binary", "s3cr", 60) and "done")
           } }"#,
    )
    .start();
    assert_eq!(nginx.get("/lua").text(), "done\n");
    let list_labels = |action, field: &str| {
        extract_labels(&call_api(&nginx, action, json!({"zone": "binary"}))[field])
    };
    assert_eq!(
        (list_labels("top", "admitted"), list_labels("bans", "bans")),
        (json!(["127.0.0.1", null]), json!([null]))
    );
}
