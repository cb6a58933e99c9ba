//! Redis test servers (standalone, Cluster and Sentinel) and a fault-injecting proxy.

mod groups;
mod proxy;
mod twemproxy;

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use redis::{Client, Connection, FromRedisValue, RedisError, RedisResult};
use tempfile::TempDir;

pub use self::groups::{Cluster, Sentinel};
pub use self::proxy::Proxy;
pub use self::twemproxy::Twemproxy;
use crate::process::{self, Pid, ProcessGroupGuard, Signal};
use crate::wait::poll;
use crate::{Certificates, Port, TEST_TIMEOUT, wait_until};

/// A `redis-server` process without persistence. It is killed on drop.
pub struct Redis {
    child_process: Option<(Child, ProcessGroupGuard)>,
    port: Port,
    /// Reserved for the cluster bus.
    _cluster_bus_port: Port,
    directory: TempDir,
    is_sentinel: bool,
}

impl Redis {
    pub fn start() -> Self {
        Self::start_with_settings("")
    }

    /// Starts a server with `settings` appended to its configuration. `@PORT@` expands to its port.
    pub fn start_with_settings(settings: &str) -> Self {
        Self::start_process(settings, false)
    }

    /// Starts a server whose TCP port accepts only TLS.
    pub fn start_with_tls(certificates: &Certificates) -> Self {
        Self::start_with_settings(&format_tls_settings(certificates))
    }

    fn start_process(settings: &str, is_sentinel: bool) -> Self {
        let directory = TempDir::new().expect("failed to create a temporary directory");
        // In Redis 6.2, the cluster bus port is always the client port plus 10,000.
        let (port, _cluster_bus_port) = Port::reserve_pair(10_000);
        let mut server = Self {
            child_process: None,
            port,
            _cluster_bus_port,
            directory,
            is_sentinel,
        };
        // Tests connect over the Unix socket as the user `testbed`, independently of the TLS and
        // ACL settings for nginx.
        let config = format!(
            "bind 127.0.0.1\nport @PORT@\nunixsocket {}\nuser testbed on >testbed ~* &* +@all\n{}\n{settings}\n",
            server.socket_path().display(),
            if is_sentinel {
                ""
            } else {
                "save \"\"\nrepl-diskless-sync-delay 0"
            },
        );
        let config = config.replace("@PORT@", &server.port.to_string());
        fs::write(server.directory.path().join("redis.conf"), config)
            .expect("failed to write to the temporary directory");
        server.restart();
        server
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.addr())
    }

    pub fn socket_path(&self) -> PathBuf {
        self.directory.path().join("redis.sock")
    }

    pub fn connect(&self) -> Connection {
        let connection = self.try_connect().expect("failed to connect to Redis");
        // A read with a timeout fails with `EINTR` when a child process of the test exits.
        connection
            .set_read_timeout(None)
            .expect("failed to clear the read timeout");
        connection
    }

    fn try_connect(&self) -> RedisResult<Connection> {
        let url = format!(
            "unix://{}?user=testbed&pass=testbed",
            self.socket_path().display()
        );
        let connection = Client::open(url)?.get_connection_with_timeout(TEST_TIMEOUT)?;
        connection.set_read_timeout(Some(TEST_TIMEOUT))?;
        Ok(connection)
    }

    /// Runs the whitespace-separated `command` and returns its reply. Retries after I/O errors.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, command: &str) -> T {
        // A sentinel closes all of a server's connections when it changes its role.
        let reply = poll(|| {
            Some(self.try_query(command))
                .filter(|reply| !reply.as_ref().is_err_and(RedisError::is_io_error))
        });
        reply
            .expect("timed out waiting for a Redis reply")
            .expect(command)
    }

    pub fn try_query<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        redis::Cmd::new()
            .arg(Vec::from_iter(command.split_whitespace()))
            .query(&mut self.try_connect()?)
    }

    /// Runs `command` and discards its reply.
    #[track_caller]
    pub fn run_command(&self, command: &str) {
        self.query::<redis::Value>(command);
    }

    /// Returns the number after `label`, such as `used_memory:`, in `INFO`, or 0 if it is absent.
    pub fn get_info_field(&self, label: &str) -> u64 {
        let info: String = self.query("INFO everything");
        let suffix = info.lines().find_map(|line| line.strip_prefix(label));
        suffix
            .and_then(|suffix| suffix.split(',').next()?.parse().ok())
            .unwrap_or(0)
    }

    /// Returns the number of `EVAL` and `EVALSHA` calls.
    pub fn count_script_calls(&self) -> u64 {
        self.get_info_field("cmdstat_evalsha:calls=") + self.get_info_field("cmdstat_eval:calls=")
    }

    /// Returns the major and minor `redis_version`. Valkey reports the Redis version that it is
    /// compatible with.
    pub fn get_version(&self) -> (u32, u32) {
        let info: String = self.query("INFO server");
        let version = info
            .lines()
            .find_map(|line| line.strip_prefix("redis_version:"));
        let mut parts = version
            .expect("INFO lacks redis_version")
            .split('.')
            .flat_map(str::parse);
        parts
            .next()
            .zip(parts.next())
            .expect("redis_version is not MAJOR.MINOR")
    }

    /// Waits until this replica has reached the current replication offset of `primary`.
    pub fn wait_for_sync_with(&self, primary: &Self) {
        let primary_offset = primary.get_info_field("master_repl_offset:");
        wait_until("the replica to catch up", || {
            self.query::<String>("INFO replication")
                .contains("master_link_status:up")
                && self.get_info_field("master_repl_offset:") >= primary_offset
        });
    }

    pub fn list_keys(&self, pattern: &str) -> Vec<String> {
        self.query(&format!("KEYS {pattern}"))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(
            self.child_process
                .as_ref()
                .expect("Redis is not running")
                .0
                .id() as i32,
        )
    }

    /// Suspends the process with `SIGSTOP`. Its sockets stay open.
    pub fn suspend(&self) {
        process::send_signal(self.pid(), Signal::SIGSTOP);
    }

    pub fn resume(&self) {
        process::send_signal(self.pid(), Signal::SIGCONT);
    }

    pub fn kill(&mut self) {
        if let Some((mut child, reaper)) = self.child_process.take() {
            drop(reaper);
            let _ = child.wait();
        }
    }

    /// Kills the server if it is running, and starts it on the same port. Only data written by
    /// `SAVE` is retained.
    pub fn restart(&mut self) {
        self.kill();
        let log = self.directory.path().join("redis.log");
        let output = File::create(&log).expect("failed to write to the temporary directory");
        let child = Command::new(
            std::env::var_os("ORIGIN_LIMIT_TEST_REDIS").unwrap_or("redis-server".into()),
        )
        .arg(self.directory.path().join("redis.conf"))
        .args(self.is_sentinel.then_some("--sentinel"))
        .current_dir(&self.directory)
        .stderr(
            output
                .try_clone()
                .expect("failed to duplicate the log descriptor"),
        )
        .stdout(output)
        .process_group(0)
        .spawn()
        .expect("failed to start redis-server");
        let reaper = ProcessGroupGuard::new(Pid::from_raw(child.id() as i32));
        self.child_process = Some((child, reaper));
        let ping_reply = poll(|| self.try_query::<String>("PING").ok());
        assert!(
            ping_reply.is_some(),
            "Redis did not start:\n{}",
            fs::read_to_string(log).unwrap_or_default()
        );
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Returns the settings that require TLS for clients, replication and the cluster bus.
pub fn format_tls_settings(Certificates { ca, cert, key, .. }: &Certificates) -> String {
    format!(
        "port 0\ntls-port @PORT@\ntls-auth-clients no\ntls-replication yes\ntls-cluster yes
         tls-ca-cert-file {}\ntls-cert-file {}\ntls-key-file {}",
        ca.display(),
        cert.display(),
        key.display()
    )
}
