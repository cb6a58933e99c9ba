//! The configurations, links and figures in the README and in `docs/`.

mod figures;

use std::fs;
use std::path::{Path, PathBuf};

use testbed::{Backend, Certificates, Config, Request, project_root};

fn read_pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(project_root().join("docs")).unwrap();
    let paths = docs
        .map(|page| page.unwrap().path())
        .chain(["README.md", "CHANGELOG.md"].map(|name| project_root().join(name)));
    let pages = paths.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    pages
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

/// Returns the `http` block of `example`, with the test's addresses and directories substituted.
fn convert_to_http_block(example: &str, backend: &Backend) -> String {
    let http_contents = match example.split_once("\nhttp {") {
        Some((_, rest)) => rest.trim_end().strip_suffix('}').unwrap(),
        None => example,
    };
    let mut text = http_contents
        .replace("127.0.0.1:8080", "@ADDR@")
        .replace("127.0.0.1:8081", "@ADDR2@")
        .replace("127.0.0.1:9000", &backend.addr().to_string())
        .replace("/var/log/nginx", "@DIR@")
        .replace("/var/lib/nginx", "@DIR@");
    if text.contains("_by_lua") {
        text += &format!(
            "lua_package_path \"{}/lua/?.lua;;\";",
            project_root().display()
        );
    }
    text
}

/// Loads each example that does or does not use Lua, and sends requests to each complete site.
/// Returns the number of examples loaded and the number served.
fn check_examples(uses_lua: bool) -> (usize, usize) {
    let (backend, certificates) = (Backend::start_ok(), Certificates::generate());
    let (mut loaded_count, mut served_count) = (0, 0);
    for (path, page) in read_pages() {
        let examples = page
            .split("```nginx\n")
            .skip(1)
            .map(|rest| rest.split("```").next().unwrap());
        for example in examples.filter(|example| example.contains("_by_lua") == uses_lua) {
            let config = match example.strip_prefix("stream {") {
                Some(rest) => {
                    let (stream, http) = rest.split_once("\n}").unwrap();
                    let http = Config::new(convert_to_http_block(http, &backend));
                    http.stream(&convert_to_http_block(stream, &backend))
                }
                None => Config::new(convert_to_http_block(example, &backend)),
            };
            let config = config
                .file("redis.password", "secret")
                .file("nginx.pem", fs::read(&certificates.cert).unwrap())
                .file("nginx.key", fs::read(&certificates.key).unwrap())
                .file("redis-ca.pem", fs::read(&certificates.ca).unwrap());
            let check = config.clone().check();
            assert!(
                check.ok && !check.output.contains("[warn]"),
                "{path:?}: {}",
                check.output
            );
            loaded_count += 1;

            if example.contains("listen 127.0.0.1:8080") && !example.starts_with("stream {") {
                let request = Request::get("/v1/").header("X-Api-Key", "alice");
                let statuses = config.start().collect_statuses(&request, 101);
                assert_eq!(statuses[99..], [200, 429], "{path:?}");
                served_count += 1;
            }
        }
    }
    (loaded_count, served_count)
}

#[test]
fn examples_load_and_complete_sites_enforce_their_limit() {
    let (loaded_count, served_count) = check_examples(false);
    assert!(loaded_count >= 10 && served_count >= 2);
}

#[testbed::requires(lua)]
#[test]
fn lua_examples_load() {
    let (loaded_count, _) = check_examples(true);
    assert!(loaded_count >= 1);
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let is_anchor_character =
        |character: &char| character.is_alphanumeric() || " -_".contains(*character);
    fs::read_to_string(page)
        .unwrap()
        .lines()
        .filter(|line| line.starts_with('#'))
        .any(|line| {
            let heading_text: String = line.chars().filter(is_anchor_character).collect();
            heading_text.trim().to_lowercase().replace(' ', "-") == anchor
        })
}

#[test]
fn relative_links_and_anchors_resolve() {
    for (path, page) in read_pages() {
        let links = page
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            };
            assert!(target.exists(), "{path:?}: {link}");
            assert!(
                anchor.is_empty() || has_heading(&target, anchor),
                "{path:?}: {link}"
            );
        }
    }
}
