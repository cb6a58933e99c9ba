//! HAProxy on loopback, as a baseline for benchmarks.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use tempfile::TempDir;

use crate::process::{Pid, ProcessGroupGuard};
use crate::wait_until;

pub struct Haproxy {
    process: Child,
    _reaper: ProcessGroupGuard,
    _directory: TempDir,
}

fn create_command() -> Command {
    let program = std::env::var_os("ORIGIN_LIMIT_TEST_HAPROXY");
    Command::new(program.unwrap_or("/usr/sbin/haproxy".into()))
}

impl Haproxy {
    /// Returns the major and the minor version.
    pub fn get_version() -> (u32, u32) {
        let output = create_command().arg("-v").output();
        let text = String::from_utf8_lossy_owned(output.expect("failed to run HAProxy").stdout);
        let mut numbers = text.split([' ', '.', '-']).flat_map(str::parse);
        (numbers.next().zip(numbers.next())).expect("`haproxy -v` printed no version")
    }

    /// Starts HAProxy with `config`, and waits until it accepts connections at `address`.
    pub fn start(config: &str, address: SocketAddr) -> Self {
        let directory = TempDir::new().expect("failed to create a temporary directory");
        let path = directory.path().join("haproxy.cfg");
        fs::write(&path, config).expect("failed to write to the temporary directory");
        let process = create_command()
            .args(["-db", "-f"])
            .arg(path)
            .process_group(0)
            .spawn()
            .expect("failed to spawn HAProxy");
        let haproxy = Self {
            _reaper: ProcessGroupGuard::new(Pid::from_raw(process.id() as i32)),
            process,
            _directory: directory,
        };
        wait_until("HAProxy to listen", || TcpStream::connect(address).is_ok());
        haproxy
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id() as i32)
    }
}

impl Drop for Haproxy {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
