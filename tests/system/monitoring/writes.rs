//! Authorization of writes to the API.

use testbed::ConfigCheckResult;

use super::*;

const RESET: &str = r#"{"action":"reset","zone":"api","key":"a"}"#;
const LOOKUP: &str = r#"{"action":"lookup","zone":"api","key":"a"}"#;
const TOKEN: &str = "0123456789abcdefghijklmnopqrstuv";

/// The API with these parameters, in the same server as a site. `@ADDR2@` is a proxy in front
/// of it that adds no forwarding header, as nginx does by default from 1.29.7 on.
fn build_shared_server_config(parameters: &str, token_file: &str) -> Config {
    Config::new(format!(
        "origin_limit_zone $arg_key zone=api:64k quota=1r/h tier=origin;
         server {{
             listen @ADDR@;
             location /         {{ origin_limit zone=api; empty_gif; }}
             location = /status {{ origin_limit_api {parameters}; }}
         }}
         server {{
             listen @ADDR2@;
             location / {{ proxy_http_version 1.1; proxy_pass http://@ADDR@; }}
         }}"
    ))
    .file("token", token_file)
}

fn with_token(body: &str, authorization: &str) -> Request {
    build_json_post("/status", body).header("Authorization", authorization)
}

fn has_write_warning(config: &Config) -> bool {
    let ConfigCheckResult { ok, output } = config.clone().check();
    assert!(ok, "{output}");
    let is_warning = |line: &str| line.contains("[warn]") && line.contains("token_file");
    output.lines().any(is_warning)
}

#[test]
fn shared_server_refuses_writes_and_warns_at_load() {
    let config = build_shared_server_config("write=on", "");
    assert!(has_write_warning(&config));
    let nginx = config.start();
    nginx.get("/?key=a");
    for server in [nginx.addr(), nginx.addr2()] {
        let refusal = Connection::open(server).send(&build_json_post("/status", RESET));
        assert_eq!(refusal.status, 403);
        assert!(refusal.text().contains("token_file"), "{}", refusal.text());
    }
    assert_eq!(
        nginx.send(&build_json_post("/status", LOOKUP)).json()["used"],
        1
    );
    assert_eq!(nginx.get("/?key=a").status, 429);
}

#[test]
fn server_is_dedicated_only_without_other_content() {
    for (others, is_own) in [
        ("", true),
        ("location = /metrics { origin_limit_metrics; }", true),
        (
            "location = /read { origin_limit off; origin_limit_api; }",
            true,
        ),
        ("location / { empty_gif; }", false),
        ("root www;", false),
        ("location /files { root html; }", false),
        ("location ~ \\.php$ { proxy_pass http://@ADDR2@; }", false),
        (
            "location /metrics { origin_limit_metrics; location /metrics/app { empty_gif; } }",
            false,
        ),
    ] {
        let config = Config::new(format!(
            "origin_limit_zone $arg_key zone=api:64k quota=1r/h;
             server {{ listen @ADDR@; location = /status {{ origin_limit_api write=on; }} {others} }}"
        ));
        assert_eq!(has_write_warning(&config), !is_own, "{others}");
        let status = config
            .start()
            .send(&build_json_post("/status", RESET))
            .status;
        assert_eq!(status, if is_own { 200 } else { 403 }, "{others}");
    }
}

#[test]
fn only_valid_token_authorizes_writes_from_any_address() {
    let config = build_shared_server_config("write=on token_file=token", TOKEN);
    assert!(!has_write_warning(&config));
    let nginx = config.start();
    nginx.get("/?key=a");
    assert_eq!(nginx.send(&build_json_post("/status", RESET)).status, 401);
    for wrong in [
        "Bearer".to_owned(),
        format!("Bearer {}", &TOKEN[1..]),
        format!("Bearer {TOKEN}w"),
        format!("Bearer {}", TOKEN.to_uppercase()),
        format!("Basic {TOKEN}"),
        TOKEN.to_owned(),
    ] {
        let refusal = nginx.send(&with_token(RESET, &wrong));
        assert_eq!(refusal.status, 401, "{wrong}");
        assert!(
            refusal
                .header("WWW-Authenticate")
                .unwrap()
                .starts_with("Bearer")
        );
    }
    assert_eq!(nginx.get("/?key=a").status, 429);

    let from_remote = |request: Request| {
        let request = request
            .header("Host", "api.test")
            .header("X-Forwarded-For", "192.0.2.1");
        nginx.send(&request).status
    };
    for scheme in ["Bearer", "bearer "] {
        assert_eq!(
            from_remote(with_token(RESET, &format!("{scheme} {TOKEN}"))),
            200
        );
        assert_eq!(send_requests(&nginx, "/?key=a", 2), [200, 429]);
    }
    assert_eq!(
        from_remote(with_token(LOOKUP, &format!("Bearer {TOKEN}"))),
        200
    );
    for request in [
        build_json_post("/status", LOOKUP),
        with_token(LOOKUP, "Bearer wrong"),
    ] {
        assert!(matches!(from_remote(request), 401 | 403));
    }
    assert!(!nginx.read_error_log().contains(TOKEN));
}

#[test]
fn each_parameter_grants_only_its_own_access() {
    for (parameters, without_token, with_valid_token) in [
        ("write=on remote=on", 200, 200),
        ("write=on remote=on token_file=token", 401, 200),
        ("token_file=token", 403, 403),
        ("", 403, 403),
    ] {
        let config = build_shared_server_config(parameters, TOKEN);
        assert!(!has_write_warning(&config), "{parameters}");
        let nginx = config.start();
        let requests = [
            build_json_post("/status", RESET),
            with_token(RESET, &format!("Bearer {TOKEN}")),
        ];
        let statuses = requests.map(|request| nginx.send(&request).status);
        assert_eq!(statuses, [without_token, with_valid_token], "{parameters}");
    }
}

#[test]
fn token_file_is_trimmed_and_reread_on_reload() {
    let nginx = build_shared_server_config(
        "write=on token_file=token",
        &format!("\u{feff}{TOKEN} \r\n"),
    )
    .start();
    let status = |token: &str| {
        nginx
            .send(&with_token(RESET, &format!("Bearer {token}")))
            .status
    };
    assert_eq!(status(TOKEN), 200);

    let next = TOKEN.to_uppercase();
    std::fs::write(nginx.directory().join("token"), format!("{next}\n")).unwrap();
    nginx.reload();
    assert_eq!([TOKEN, &next].map(status), [401, 200]);
}

#[test]
fn missing_or_empty_token_file_fails_the_configuration_test() {
    for (name, content) in [("absent", TOKEN), ("token", ""), ("token", " \r\n")] {
        let parameters = format!("write=on token_file={name}");
        let ConfigCheckResult { ok, output } =
            build_shared_server_config(&parameters, content).check();
        assert!(!ok && output.contains(name), "{content:?}: {output}");
    }
}
