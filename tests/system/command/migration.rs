//! The commands and configurations of docs/migrating-from-limit-req.md.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use testbed::{Backend, Config, Request, nginx_path, project_root, wait_until};

const ZONES: &str = "limit_req_zone $arg_k zone=limit_req_a:1m rate=1r/m;\r\n";
const INCLUDED_CONFIG: &str =
    "limit_req\tzone=limit_req_a; limit_req_dry_run off;limit_req_status 418;";
const SITE_CONFIG: &str = "server {
    listen @ADDR@;
    location / {limit_req_log_level info; include snippets/limit_req.conf; empty_gif;}
    add_header X-Status \"$limit_req_status ${limit_req_status}\" always;
}";

fn read_page() -> String {
    fs::read_to_string(project_root().join("docs/migrating-from-limit-req.md")).unwrap()
}

/// Loads the page's `nginx` block that contains `marker`.
fn load_example(marker: &str, backend: &Backend) -> Config {
    let page = read_page();
    let mut examples = page
        .split("```nginx\n")
        .skip(1)
        .filter_map(|rest| rest.split("```").next());
    let example = examples.find(|example| example.contains(marker)).unwrap();
    let http = (example
        .replace("127.0.0.1:8080", "@ADDR@")
        .replace("127.0.0.1:8081", "@ADDR@"))
    .replace("127.0.0.1:9000", &backend.addr().to_string())
    .replace("/var/log/nginx", "@DIR@");
    Config::new(http)
}

/// Runs the page's `sh` blocks, with `nginx` bound to the instance in `prefix_directory`.
fn run_documented_commands(prefix_directory: &Path) {
    const NGINX_SHELL_FUNCTION: &str =
        r#"nginx() { "$BINARY" -p "$PREFIX" -c nginx.conf -e stderr "$@"; }"#;
    let page = read_page();
    let commands: String = (page.split("```sh\n").skip(1))
        .map(|rest| rest.split("```").next().unwrap())
        .collect();
    let commands = commands.replace("/etc/nginx", prefix_directory.to_str().unwrap());
    let output = Command::new("sh")
        .args(["-ec", &format!("{NGINX_SHELL_FUNCTION}\n{commands}")])
        .env("BINARY", nginx_path())
        .env("PREFIX", prefix_directory)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn migration_renames_directives_in_every_included_file() {
    let nginx = Config::new(
        "limit_req_log_level warn;
         include conf.d/*.conf;
         include sites-enabled/*;
         server { listen @ADDR@; }",
    )
    .file("conf.d/rate zones.conf", ZONES)
    .file("snippets/limit_req.conf", INCLUDED_CONFIG)
    .start();
    let site = SITE_CONFIG.replace("@ADDR@", &format!("{} default_server", nginx.addr()));
    let prefix_directory = nginx.directory();
    for directory in ["sites-available", "sites-enabled"] {
        fs::create_dir(prefix_directory.join(directory)).unwrap();
    }
    fs::write(prefix_directory.join("sites-available/bob's shop"), site).unwrap();
    let link = prefix_directory.join("sites-enabled/my shop");
    symlink("../sites-available/bob's shop", &link).unwrap();

    run_documented_commands(prefix_directory);

    assert!(link.is_symlink());
    assert_eq!(
        fs::read_dir(prefix_directory.join("sites-enabled"))
            .unwrap()
            .count(),
        1
    );
    let files = [
        "nginx.conf",
        "conf.d/rate zones.conf",
        "snippets/limit_req.conf",
        "sites-enabled/my shop",
    ];
    for file in files {
        // Zone names and file names are user-defined, and must not be renamed.
        let text = nginx
            .read_file(file)
            .replace("limit_req_a", "")
            .replace("limit_req.conf", "");
        assert!(
            text.contains("origin_limit") && !text.contains("limit_req"),
            "{file}: {text}"
        );
    }
    let request = Request::get("/?k=a");
    wait_until("a refusal by the reloaded site", || {
        let response = nginx.send(&request);
        response.status == 418
            && response.headers.get("X-RateLimit-Tier") == Some("edge")
            && response.headers.get("X-Status") == Some("REJECTED REJECTED")
    });
}

#[test]
fn comparison_logs_both_statuses_for_every_request() {
    let backend = Backend::start_ok();
    let mut nginx = load_example("log_format compare", &backend).start();
    nginx.collect_statuses(&Request::get("/"), 103);
    nginx.quit();
    let expected = "PASSED PASSED\n".repeat(100) + &"REJECTED_DRY_RUN REJECTED\n".repeat(3);
    assert_eq!(nginx.read_file("compare.log"), expected);
}

#[test]
fn limit_per_location_decides_like_limit_conn() {
    let (backend, latch) = Backend::start_blocking();
    let example = load_example("$connection_limit", &backend);
    let with_limit_conn = (example.clone())
        .replace(
            "origin_limit zone=z;",
            "limit_conn old 10; limit_conn_status 429;",
        )
        .replace("set $connection_limit 2;", "limit_conn old 2;")
        .replace(
            "server {",
            "limit_conn_zone $binary_remote_addr zone=old:1m; server {",
        );
    let nodes = [example.start(), with_limit_conn.start()];
    let mut held_connections = Vec::new();
    for held_count in 1..=10 {
        let statuses = nodes.each_ref().map(|nginx| {
            held_connections
                .push_mut(nginx.connect())
                .write(&Request::get("/hold"));
            wait_until("the request to be held", || {
                backend.in_flight_count() == held_connections.len()
            });
            ["/downloads/", "/"].map(|path| nginx.get(path).status)
        });
        let expected = [2, 10].map(|limit| if held_count < limit { 200 } else { 429 });
        assert_eq!(statuses, [expected; 2], "{held_count}");
    }
    latch.open();
}
