//! The nginx under test.

mod config;
mod example;
mod instance;
mod log;
mod server;

use std::env;
use std::path::{Path, PathBuf};

pub use config::{Config, ConfigCheckResult};
pub use server::Nginx;

pub fn project_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("CARGO_MANIFEST_DIR has no parent directory")
}

pub fn nginx_path() -> PathBuf {
    get_artifact_path("ORIGIN_LIMIT_TEST_NGINX", "build/nginx")
}

pub fn module_path() -> PathBuf {
    get_artifact_path(
        "ORIGIN_LIMIT_TEST_MODULE",
        "build/ngx_http_origin_limit_module.so",
    )
}

fn get_artifact_path(variable: &str, default: &str) -> PathBuf {
    let path = project_root().join(env::var_os(variable).unwrap_or_else(|| default.into()));
    assert!(
        path.exists(),
        "{} is missing: run `make`, or set {variable}",
        path.display()
    );
    path
}

fn split_environment_variable(variable: &str) -> Vec<String> {
    let value = env::var(variable).unwrap_or_default();
    value.split_whitespace().map(str::to_owned).collect()
}
