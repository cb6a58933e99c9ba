//! A twemproxy test process. Debian's package and binary are named `nutcracker`.

use std::fs;
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use super::Redis;
use crate::process::{Pid, ProcessGroupGuard};
use crate::{Port, wait_until};

/// A proxy that shards keys over several servers. It is killed on drop.
pub struct Twemproxy {
    child: Child,
    port: Port,
    _stats_port: Port,
    _reaper: ProcessGroupGuard,
    _directory: TempDir,
}

impl Twemproxy {
    /// Starts a proxy for `shards`, with `setting` added to the pool's configuration.
    pub fn start(shards: &[Redis], setting: &str) -> Self {
        let directory = TempDir::new().expect("failed to create a temporary directory");
        let (port, stats_port) = (Port::reserve(), Port::reserve());
        let mut config = format!(
            "pool:\n  listen: {}\n  redis: true\n  hash: md5\n  distribution: modula\n  {setting}\n  servers:\n",
            port.addr()
        );
        for (index, shard) in shards.iter().enumerate() {
            config += &format!("    - {}:1 shard{index}\n", shard.addr());
        }
        fs::write(directory.path().join("pool.yml"), config)
            .expect("failed to write to the temporary directory");
        let child = Command::new("/usr/sbin/nutcracker")
            .args([
                "-c",
                "pool.yml",
                "-a",
                "127.0.0.1",
                "-s",
                &stats_port.to_string(),
            ])
            .current_dir(&directory)
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("failed to start nutcracker");
        let reaper = ProcessGroupGuard::new(Pid::from_raw(child.id() as i32));
        wait_until("twemproxy to listen", || {
            TcpStream::connect(port.addr()).is_ok()
        });
        Self {
            child,
            port,
            _stats_port: stats_port,
            _reaper: reaper,
            _directory: directory,
        }
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.port.addr())
    }
}

impl Drop for Twemproxy {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
