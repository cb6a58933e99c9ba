//! The configurations of docs/proxies-and-ingress.md.

use testbed::Backend;

use super::*;

/// Returns the page's text between the first `start` and the next `end`.
fn read_page_section(start: &str, end: &str) -> String {
    let page = std::fs::read_to_string(testbed::project_root().join("docs/proxies-and-ingress.md"))
        .unwrap();
    let (_, rest) = page.split_once(start).unwrap();
    rest.split_once(end).unwrap().0.to_owned()
}

#[test]
fn counts_clients_behind_a_balancer_despite_forged_headers() {
    let backend = Backend::start_ok();
    let http = read_page_section("```nginx\n", "```")
        .replace("10.0.0.0/8", "127.0.0.1")
        .replace("127.0.0.1:8080", "@ADDR@")
        .replace("127.0.0.1:9000", &backend.addr().to_string());
    let nginx = Config::new(http).start();
    let balancer = Config::new(
        "server {
             listen @ADDR@;
             location / { proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for; proxy_pass http://@NODE@; }
         }",
    )
    .set("NODE", nginx.addr())
    .without_module()
    .start();
    let send_forged = |source: [u8; 4], address, index: usize| {
        let request = Request::get("/").header("X-Forwarded-For", format!("192.0.2.{index}"));
        Connection::open_from(source, address).send(&request).status
    };
    assert!((0..100).all(|index| send_forged([127, 0, 0, 2], balancer.addr(), index) == 200));
    for address in [balancer.addr(), nginx.addr()] {
        assert_eq!(send_forged([127, 0, 0, 2], address, 200), 429);
    }
    assert_eq!(send_forged([127, 0, 0, 3], balancer.addr(), 0), 200);
}

#[test]
fn ingress_snippets_share_one_limit_between_pods() {
    let redis = Redis::start();
    let main = read_page_section("  main-snippets: |", "  http-snippets").replace(
        "/usr/lib/nginx/modules/ngx_http_origin_limit_module.so",
        testbed::module_path().to_str().unwrap(),
    );
    let http = read_page_section("  http-snippets: |", "```").replace(
        "redis://valkey.default.svc:6379",
        &format!("{} timeout=20s", redis.url()),
    );
    let location = read_page_section("nginx.org/location-snippets: |", "```");
    let config = Config::new(format!(
        "{http} server {{ listen @ADDR@; location / {{ {location} empty_gif; }} }}"
    ));
    let pods = [(); 2].map(|()| config.clone().without_module().main(&main).start());
    let request = Request::get("/").header(KEY, "alice");
    let statuses = (0..120).map(|index| pods[index % 2].send(&request).status);
    let admitted_count = statuses.filter(|&status| status == 200).count();
    // The default slack is 3%.
    assert!((100..=103).contains(&admitted_count), "{admitted_count}");
}
