//! Signals and `/proc` statistics for processes that are not children of the test.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub use nix::sys::signal::Signal;
pub use nix::unistd::Pid;

/// Sends `signal` to `pid`. Errors are ignored, because the process may have exited.
pub fn send_signal(pid: Pid, signal: Signal) {
    let _ = nix::sys::signal::kill(pid, signal);
}

/// Whether `pid` exists and is not a zombie.
pub fn is_running(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| {
        let state = stat.rsplit_once(") ").map_or("Z", |(_, rest)| rest);
        !state.starts_with(['Z', 'X'])
    })
}

/// The CPU time that a process's main thread has used.
pub fn read_cpu_time(pid: Pid) -> Duration {
    let stat =
        fs::read_to_string(format!("/proc/{pid}/schedstat")).expect("failed to read schedstat");
    let nanos = stat.split(' ').next().and_then(|nanos| nanos.parse().ok());
    Duration::from_nanos(nanos.expect("the first field of schedstat is not an integer"))
}

/// The value of `field`, such as `RssAnon`, in `/proc/PID/status`. `None` if the process has
/// exited.
pub fn read_status_kilobytes(pid: Pid, field: &str) -> Option<usize> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let (_, rest) = status.split_once(&format!("{field}:"))?;
    rest.split_whitespace().next()?.parse().ok()
}

pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|metadata| metadata.uid() == 0)
}

/// Kills a process group when dropped, or when the test process exits or is killed.
#[derive(Debug)]
pub struct ProcessGroupGuard(Child);

impl ProcessGroupGuard {
    pub fn new(leader: Pid) -> Self {
        let shell = Command::new("sh")
            .args(["-c", &format!("read -r _; kill -9 -{leader}")])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn();
        Self(shell.expect("failed to spawn sh"))
    }
}

impl Drop for ProcessGroupGuard {
    fn drop(&mut self) {
        // `wait` closes the shell's stdin, so `read` returns and `kill` runs.
        let _ = self.0.wait();
    }
}

/// Runs `program`, which must succeed. Returns its output, and its CPU seconds and peak RSS in
/// kilobytes as GNU time reports them.
pub fn measure_command(program: &Path, arguments: &[&str]) -> (String, f64, f64) {
    let output = Command::new("time")
        .args(["--format", "%U %S %M"])
        .arg(program)
        .args(arguments)
        .output()
        .expect("failed to run GNU time");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
    let fields = errors.lines().last().unwrap_or_default().split(' ');
    let numbers = Vec::from_iter(fields.filter_map(|field| field.parse::<f64>().ok()));
    let [user_seconds, system_seconds, peak_kilobytes] = numbers[..] else {
        panic!("unexpected output of GNU time: {errors}");
    };
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    (text, user_seconds + system_seconds, peak_kilobytes)
}
