//! One credential is one key, in a query argument, a cookie or HTTP Basic.

use testbed::{Backend, http2};

use super::*;

/// `http` and `server` directives, and a zone's key. `@IN@` is the variable that holds `abc`.
const DERIVATIONS: [(&str, &str, &str); 7] = [
    ("", "", "$@IN@"),
    ("", "", "v1:${@IN@}:$scheme"),
    ("map $@IN@ $key { abc acme; default ''; }", "", "$key"),
    ("map $scheme $key { default key:$@IN@; }", "", "$key"),
    ("", "set $key $@IN@;", "$key"),
    (
        "map $@IN@ $tenant { abc acme; default ''; }",
        "set $key t:$tenant;",
        "$key",
    ),
    (
        "map $copy $key { abc acme; default ''; }",
        "set $copy $@IN@;",
        "$key",
    ),
];

/// One nginx for each derivation of `variable`, and for `origin_limit_key` with `source`. Each path
/// has its own zone of 4 requests.
fn start_sites(variable: &str, source: &str, check: impl Fn(&Nginx, &str, &str)) {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    let directive = format!("origin_limit_key $client {source};");
    let mapped = format!("{directive} map $client $key {{ default t:$client; }}");
    let defined = [(&*directive, "", "$client"), (&*mapped, "", "$key")];
    for (index, (http, server, key)) in DERIVATIONS.into_iter().chain(defined).enumerate() {
        let nginx = build_site_config(
            &format!(
                "{} {http}
                 origin_limit_zone {key} zone=local:64k quota=4r/h;
                 origin_limit_zone {key} zone=shared{index}:64k quota=4r/h tier=origin redis=main;
                 origin_limit_zone {key} zone=gate:64k quota=4r/h;
                 origin_limit_zone {key} zone=redirect:64k quota=4r/h;
                 upstream gated {{ server @BACKEND@; origin_limit zone=gate; origin_limit_status 429; }}",
                format_redis_directive(&redis)
            ),
            &format!(
                "{server}
                 location /local    {{ origin_limit zone=local; empty_gif; }}
                 location /shared   {{ origin_limit zone=shared{index}; empty_gif; }}
                 location /gate     {{ proxy_pass http://gated; }}
                 location /redirect {{ try_files /absent /target?page=1&$args; }}
                 location /target   {{ origin_limit zone=redirect; empty_gif; }}"
            ),
        )
        .set("IN", variable)
        .set("BACKEND", backend.addr())
        .start();
        for path in ["local", "shared", "gate", "redirect"] {
            check(&nginx, path, &format!("/{path} {http} {server} {key}"));
        }
    }
}

#[test]
fn argument_is_one_key_in_any_encoding() {
    start_sites("arg_api_key", "query=api_key", |nginx, path, case| {
        let get_status = |query| nginx.get(&format!("/{path}?{query}")).status;
        let conflicts = ["api_key=x&api_key=abc", "API_KEY=&api%5Fkey=abc"];
        assert_eq!(conflicts.map(get_status), [400; 2], "{case}");
        let variants = [
            "api_key=%61bc",
            "api%5Fkey=abc",
            "x=1&x=2&Api_Key=a%62c&api_key=abc",
            "api_key=abc",
            "api_key=ab%63",
            "%61pi_key=%61%62%63",
        ];
        assert_eq!(
            variants.map(get_status),
            [200, 200, 200, 200, 429, 429],
            "{case}"
        );
    });
}

#[test]
fn cookie_is_one_key_and_a_repeated_one_is_counted_by_address() {
    start_sites("cookie_sid", "cookie=sid", |nginx, path, case| {
        let get_status = |cookie| {
            nginx
                .send(&build_request(path, &[("Cookie", cookie)]))
                .status
        };
        let variants = [
            "sid=%61bc",
            "a=1; sid=\"abc\"",
            "s%69d=abc; sid=abc",
            "sid=abc",
            "SID=ab%63",
        ];
        assert_eq!(
            variants.map(get_status),
            [200, 200, 200, 200, 429],
            "{case}"
        );

        let send_split = |(index, address)| {
            let first = format!("sid=x{index}");
            let headers = [
                ("Cookie", &*first),
                ("Cookie", "sid=abc"),
                ("X-Real-IP", address),
            ];
            http2::send(nginx.addr2(), &build_request(path, &headers)).status
        };
        let statuses = [0, 1, 2, 3, 4].map(|index| send_split((index, "192.0.2.1")));
        assert_eq!(statuses, [200, 200, 200, 200, 429], "{case}");
    });
}

#[test]
fn backend_receives_the_bytes_that_the_client_sent() {
    let backend = Backend::start(|request| {
        testbed::BackendResponse::ok().header("X-Target", &request.target)
    });
    let nginx = build_site_config(
        "map $arg_key $mapped { default $arg_key; }
         origin_limit_zone $mapped$copy$cookie_sid zone=z:64k quota=1r/h;",
        "location / {
             set $copy $arg_key; origin_limit zone=z;
             proxy_pass http://@BACKEND@/$arg_key/$mapped/$copy/$cookie_sid;
         }",
    )
    .set("BACKEND", backend.addr())
    .start();
    let response = nginx.send(&build_request("?key=%61%26+", &[("Cookie", "sid=%62")]));
    assert_eq!(
        response.header("X-Target"),
        Some("/%61%26+/%61%26+/%61%26+/%62")
    );
    assert_eq!(
        nginx
            .send(&build_request("?key=a%26%20", &[("Cookie", "sid=b")]))
            .status,
        429
    );
}

#[test]
fn argument_that_a_rewrite_drops_is_still_one_key() {
    for (http, key) in [
        ("origin_limit_key $client query=key;", "$client"),
        ("", "$copy"),
    ] {
        let nginx = build_site_config(
            &format!("{http} origin_limit_zone {key} zone=z:64k quota=2r/h;"),
            "location /       { set $copy k:$arg_key; rewrite ^ /target? last; }
             location /target { origin_limit zone=z; empty_gif; }",
        )
        .start();
        let queries = [
            "key=abc",
            "key=%61bc",
            "key=a%62c",
            "key=x&key=abc",
            "key=other",
        ];
        let statuses = queries.map(|query| nginx.get(&format!("/?{query}")).status);
        assert_eq!(statuses, [200, 200, 429, 400, 200], "{key}");
    }
}

#[test]
fn repeated_argument_is_refused_only_by_a_zone_that_reads_it() {
    let nginx = build_site_config(
        "map $arg_tag $tagged { default 1; }
         map $http_x_api_key $client { default $http_x_api_key; }
         origin_limit_zone $client zone=header:64k quota=9r/h;
         origin_limit_zone $arg_tag zone=tag:64k quota=9r/h;",
        "set $unused $tagged;
         location /header { origin_limit zone=header; origin_limit zone=tag dry_run; empty_gif; }
         location /tag    { origin_limit zone=tag; empty_gif; }",
    )
    .start();
    let get_status = |path| nginx.send(&build_request(path, &[(KEY, "alice")])).status;
    assert_eq!(
        ["header?tag=a&tag=b", "tag?tag=a&tag=b"].map(get_status),
        [200, 400]
    );
}

#[test]
fn argument_cannot_collide_with_address_key() {
    let nginx = build_site_config(
        "origin_limit_key $client query=key; origin_limit_zone $client zone=z:64k quota=9r/h;",
        "location / { origin_limit zone=z; empty_gif; }",
    )
    .start();
    for query in [
        "key=%20127.0.0.1",
        "key=+127.0.0.1",
        "key=127.0.0.1",
        "key=",
        "",
    ] {
        nginx.get(&format!("/?{query}"));
    }
    assert_eq!(get_usage(&nginx, "z", "127.0.0.1"), 2);
}

#[test]
fn ignore_case_applies_to_requests_and_to_typed_keys() {
    let http = "origin_limit_key $by_basic basic ignore_case;
                origin_limit_key $by_query query=user ignore_case;
                origin_limit_key $by_header header=X-User ignore_case;
                origin_limit_zone $by_basic zone=basic:64k quota=9r/h;
                origin_limit_zone $by_query zone=query:64k quota=9r/h;
                origin_limit_zone $by_header zone=header:64k quota=9r/h;";
    let limits = "location / { origin_limit zone=basic; origin_limit zone=query; origin_limit zone=header; empty_gif; }";
    let nginx = build_site_config(http, limits).start();
    for (basic, query, header) in [
        ("Basic am9zw6kgYjp4", "jos%C3%A9+b", "josé b"),
        // " JOSE", a combining accent, and " B :y".
        (
            "basic IEpPU0XMgSBCIDp5",
            "+JOSE%CC%81%20B+",
            "JOSE\u{301} B\u{A0}",
        ),
    ] {
        let headers = [("Authorization", basic), ("X-User", header)];
        assert_eq!(
            nginx
                .send(&build_request(&format!("?user={query}"), &headers))
                .status,
            200
        );
    }
    nginx.get("/");
    for zone in ["basic", "query", "header"] {
        let usage = [" JOSÉ B ", "127.0.0.1"].map(|key| get_usage(&nginx, zone, key));
        assert_eq!(usage, [2, 1], "{zone}");
    }
}

#[test]
fn fair_queue_has_one_tenant_for_all_encodings() {
    let latch = testbed::Latch::default();
    let backend_latch = latch.clone();
    let order = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let arrivals = order.clone();
    let backend = Backend::start(move |request| {
        arrivals.lock().unwrap().push(request.target.clone());
        backend_latch.wait();
        testbed::BackendResponse::ok()
    });
    let nginx = build_site_config(
        "origin_limit_zone all zone=z:64k concurrency=1;
         upstream gated { server @BACKEND@; origin_limit zone=z; origin_limit_queue 9 timeout=20s fair=$arg_t; }",
        "location / { proxy_pass http://gated; }",
    )
    .set("BACKEND", backend.addr())
    .start();
    std::thread::scope(|scope| {
        let nginx = &nginx;
        for (index, tenant) in ["first", "abc", "%61bc", "a%62c", "ab%63", "other"]
            .into_iter()
            .enumerate()
        {
            scope.spawn(move || nginx.get(&format!("/?t={tenant}")));
            testbed::wait_until("the request is sent or queued", || {
                backend.request_count() + nginx.find_log_lines("queueing fetch").len() == index + 1
            });
        }
        latch.open();
    });
    assert!(
        order.lock().unwrap()[..3].contains(&"/?t=other".to_owned()),
        "{order:?}"
    );
}

#[test]
fn configuration_check_reports_a_key_from_the_request_body() {
    for (http, key, is_reported) in [
        ("", "$request_body", true),
        ("map $request_body $key { ~user=(\\w+) $1; }", "$key", true),
        (
            "map $uri $body { default $request_body; } server { set $key a:$body; }",
            "$key",
            true,
        ),
        (
            "map $uri $key { default 1; # $request_body\n } log_format full $request_body;",
            "$key",
            false,
        ),
    ] {
        let check = Config::new(format!(
            "origin_limit_zone {key} zone=z:64k quota=1r/h; {http}"
        ))
        .check();
        assert!(check.ok, "{}", check.output);
        assert_eq!(
            check.output.contains("field="),
            is_reported,
            "{http}: {}",
            check.output
        );
    }
}

#[testbed::requires(lua)]
#[test]
fn lua_normalizes_the_zones_key_and_refuses_an_empty_one() {
    let nginx = build_site_config(
        &format!(
            r#"lua_package_path "{}/lua/?.lua;;";
               origin_limit_zone $arg_key zone=z:64k quota=3r/h empty_key=reject;"#,
            testbed::project_root().display()
        ),
        r#"location / { content_by_lua_block {
               local limits = require "resty.origin_limit"
               local allowed, _, reset = limits.incoming("z", ngx.var.arg_key or "")
               ngx.print(allowed and "allowed" or reset and "limited" or "invalid")
           } }"#,
    )
    .start();
    let queries = [
        "",
        "key=x&key=abc",
        "key=abc",
        "key=%61bc",
        "k%65y=abc",
        "key=a%62c",
    ];
    assert_eq!(
        queries.map(|query| nginx.get(&format!("/?{query}")).text()),
        [
            "invalid", "invalid", "allowed", "allowed", "allowed", "limited"
        ]
    );
}
