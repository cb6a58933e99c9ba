//! The builder for a test's nginx configuration.

use std::fmt::Display;
use std::path::PathBuf;

use super::instance::Instance;
use super::{Nginx, split_environment_variable};

/// The contents of an `http` block, with main-context directives, files and process settings.
///
/// | Placeholder | Becomes |
/// | --- | --- |
/// | `@ADDR@`, `@ADDR2@`, `@ADDR3@` | `127.0.0.1:PORT`, each with a distinct reserved port |
/// | `@PORT@`, `@PORT2@`, `@PORT3@` | the port numbers of those addresses |
/// | `@DIR@` | the instance's temporary directory, which is also its prefix |
/// | `@NAME@` | the value passed to [`set`](Self::set) |
#[derive(Clone, Debug)]
pub struct Config {
    pub(super) http: String,
    pub(super) main: String,
    pub(super) stream: Option<String>,
    pub(super) has_http_block: bool,
    pub(super) loads_module_first: bool,
    pub(super) workers: usize,
    pub(super) connections: usize,
    pub(super) module: Option<PathBuf>,
    pub(super) values: Vec<(String, String)>,
    pub(super) files: Vec<(String, Vec<u8>)>,
    pub(super) environment: Vec<(String, String)>,
    pub(super) wrapper: Vec<String>,
    pub(super) loads_module: bool,
    pub(super) unprivileged: bool,
    pub(super) on_system_nginx: bool,
}

/// The result of `nginx -t`.
#[derive(Clone, Debug)]
pub struct ConfigCheckResult {
    pub ok: bool,
    pub output: String,
}

impl Config {
    pub fn new(http: impl Into<String>) -> Self {
        Self {
            http: http.into(),
            main: String::new(),
            stream: None,
            has_http_block: true,
            loads_module_first: false,
            workers: 1,
            connections: 2048,
            module: None,
            values: Vec::new(),
            files: Vec::new(),
            environment: Vec::new(),
            wrapper: split_environment_variable("ORIGIN_LIMIT_TEST_WRAPPER"),
            loads_module: true,
            unprivileged: false,
            on_system_nginx: false,
        }
    }

    /// `worker_processes`, 1 by default.
    pub fn workers(mut self, count: usize) -> Self {
        self.workers = count;
        self
    }

    /// `worker_connections`, 2048 by default.
    pub fn connections(mut self, count: usize) -> Self {
        self.connections = count;
        self
    }

    /// Loads another build of the module, such as an earlier release.
    pub fn module(mut self, path: impl Into<PathBuf>) -> Self {
        self.module = Some(path.into());
        self
    }

    /// Adds directives outside the `http` block.
    pub fn main(mut self, directives: &str) -> Self {
        self.main += directives;
        self.main.push('\n');
        self
    }

    /// Adds a `stream` block with `contents` after the `http` block.
    pub fn stream(mut self, contents: &str) -> Self {
        self.stream = Some(contents.to_owned());
        self
    }

    pub fn without_http(mut self) -> Self {
        self.has_http_block = false;
        self
    }

    /// Loads the module before those of `ORIGIN_LIMIT_TEST_PRELOAD`.
    pub fn load_module_first(mut self) -> Self {
        self.loads_module_first = true;
        self
    }

    /// Substitutes `value` for the placeholder `@name@`, including on reloads.
    pub fn set(mut self, name: &str, value: impl Display) -> Self {
        self.values.push((name.to_owned(), value.to_string()));
        self
    }

    /// Replaces `old` with `new` in the `http` block. Panics if `old` does not occur.
    #[track_caller]
    pub fn replace(mut self, old: &str, new: &str) -> Self {
        assert!(
            self.http.contains(old),
            "the http block does not contain {old:?}"
        );
        self.http = self.http.replace(old, new);
        self
    }

    /// Writes `content` to `path`, relative to `@DIR@`. nginx's default root is `html`.
    pub fn file(mut self, path: &str, content: impl Into<Vec<u8>>) -> Self {
        self.files.push((path.to_owned(), content.into()));
        self
    }

    /// Sets an environment variable of the master and its workers.
    pub fn env(mut self, name: &str, value: impl Display) -> Self {
        self.environment.push((name.to_owned(), value.to_string()));
        self.main(&format!("env {name};"))
    }

    /// Runs nginx under `command`, such as `valgrind -q`. An error that valgrind reports fails the
    /// test.
    pub fn wrapper(mut self, command: &str) -> Self {
        self.wrapper = command.split_whitespace().map(str::to_owned).collect();
        self
    }

    /// Does not load the module, for an nginx that is a backend or a baseline.
    pub fn without_module(mut self) -> Self {
        self.loads_module = false;
        self
    }

    /// Omits `user root;`, so that workers started by root switch to nginx's default user.
    pub fn unprivileged(mut self) -> Self {
        self.unprivileged = true;
        self
    }

    /// Uses Debian's nginx, its Lua module and the output of `make module`, ignoring the
    /// `ORIGIN_LIMIT_TEST_*` paths. For benchmarks against Lua limiters.
    pub fn on_system_nginx(mut self) -> Self {
        self.on_system_nginx = true;
        self
    }

    /// Runs `nginx -t`.
    pub fn check(self) -> ConfigCheckResult {
        Instance::create(self).check()
    }

    /// Starts nginx, and waits until its ports are bound and its workers are forked.
    #[track_caller]
    pub fn start(self) -> Nginx {
        self.try_start().expect("nginx failed to start")
    }

    /// Like [`start`](Self::start), but returns nginx's stderr on failure.
    pub fn try_start(self) -> Result<Nginx, String> {
        let mut nginx = Nginx::stopped(Instance::create(self));
        nginx.try_start()?;
        Ok(nginx)
    }
}
