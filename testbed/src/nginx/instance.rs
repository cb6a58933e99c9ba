//! The directory, ports and command line of one nginx instance.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::{
    Config, ConfigCheckResult, module_path, nginx_path, project_root, split_environment_variable,
};
use crate::Port;
use crate::process::is_root;

const SYSTEM_NGINX: &str = "/usr/sbin/nginx";
const SYSTEM_MODULES: [&str; 3] = [
    "/usr/lib/nginx/modules/ndk_http_module.so",
    "/usr/lib/nginx/modules/ngx_http_lua_module.so",
    "build/system/ngx_http_origin_limit_module.so",
];

#[derive(Debug)]
pub(super) struct Instance {
    pub config: Config,
    pub directory: TempDir,
    pub ports: [Port; 3],
}

impl Instance {
    pub fn create(config: Config) -> Self {
        let directory = tempfile::Builder::new()
            .prefix("testbed-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir()
            .expect("failed to create a temporary directory");
        fs::create_dir(directory.path().join("logs"))
            .expect("failed to write to the temporary directory");
        for (name, content) in &config.files {
            let path = directory.path().join(name);
            fs::create_dir_all(path.parent().expect("the path has no parent directory"))
                .expect("failed to write to the temporary directory");
            fs::write(path, content).expect("failed to write to the temporary directory");
        }
        let ports = std::array::from_fn(|_| Port::reserve());
        Self {
            config,
            directory,
            ports,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The contents of the file `name`, or an empty string if it does not exist.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn write_config(&self) {
        fs::write(self.path("nginx.conf"), self.render_config())
            .expect("failed to write to the temporary directory");
    }

    /// Writes `nginx.conf`, and returns the command that runs nginx with `-e startup_log`.
    pub fn command(&self, startup_log: &str) -> Command {
        self.write_config();
        let mut arguments =
            self.config
                .wrapper
                .iter()
                .map(PathBuf::from)
                .chain([if self.config.on_system_nginx {
                    SYSTEM_NGINX.into()
                } else {
                    nginx_path()
                }]);
        let mut command = Command::new(arguments.next().expect("the command line is empty"));
        command
            .args(arguments)
            .arg("-p")
            .arg(self.directory.path())
            .args(["-c", "nginx.conf", "-e", startup_log])
            // nginx parses this variable as a list of inherited socket descriptors.
            .env_remove("NGINX")
            .envs(self.config.environment.iter().cloned())
            .stdin(Stdio::null());
        command
    }

    pub fn check(&self) -> ConfigCheckResult {
        let result = self
            .command("stderr")
            .arg("-t")
            .output()
            .expect("failed to run nginx -t");
        let output = String::from_utf8_lossy(&result.stderr).into_owned();
        assert!(
            result.status.code().is_some() && !output.contains("panicked"),
            "nginx -t crashed ({}):\n{output}",
            result.status
        );
        ConfigCheckResult {
            ok: result.status.success(),
            output,
        }
    }

    fn render_config(&self) -> String {
        let Config {
            http,
            main,
            workers,
            connections,
            ..
        } = &self.config;
        let mut modules = split_environment_variable("ORIGIN_LIMIT_TEST_PRELOAD");
        if self.config.on_system_nginx {
            modules = Vec::from(
                SYSTEM_MODULES.map(|path| project_root().join(path).display().to_string()),
            );
        } else if self.config.loads_module {
            let module = self.config.module.clone().unwrap_or_else(module_path);
            let index = if self.config.loads_module_first {
                0
            } else {
                modules.len()
            };
            modules.insert(index, module.display().to_string());
        }
        let modules: String = modules
            .iter()
            .map(|path| format!("load_module \"{path}\";\n"))
            .collect();
        let user = if is_root() && !self.config.unprivileged {
            "user root;"
        } else {
            ""
        };
        // `access_log off` would disable an `access_log` that the test sets at the same level.
        let access_log = if http.contains("access_log") {
            "logs/default.log"
        } else {
            "off"
        };
        let max_open_files = connections + 2048;
        let mut text = format!(
            "{modules}{user}
worker_processes {workers};
worker_rlimit_nofile {max_open_files};
error_log logs/error.log info;
pid logs/nginx.pid;
{main}
events {{ worker_connections {connections}; }}
"
        );
        if self.config.has_http_block {
            text += &format!(
                "http {{
access_log {access_log};
client_body_temp_path body_temp;
proxy_temp_path proxy_temp;
fastcgi_temp_path fastcgi_temp;
scgi_temp_path scgi_temp;
uwsgi_temp_path uwsgi_temp;
{http}
}}
"
            );
        }
        if let Some(stream) = &self.config.stream {
            text += &format!("stream {{\n{stream}\n}}\n");
        }
        for (name, value) in self.config.values.iter().rev() {
            text = text.replace(&format!("@{name}@"), value);
        }
        for (suffix, port) in ["", "2", "3"].iter().zip(&self.ports) {
            text = text
                .replace(&format!("@ADDR{suffix}@"), &port.addr().to_string())
                .replace(&format!("@PORT{suffix}@"), &port.to_string());
        }
        text.replace("@DIR@", &self.directory.path().display().to_string())
    }
}
