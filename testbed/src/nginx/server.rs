//! A running nginx.

use std::fmt::Display;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Mutex;
use std::thread;

use nix::unistd::getpgid;

use super::instance::Instance;
use super::{ConfigCheckResult, log};
use crate::process::{self, Pid, ProcessGroupGuard, Signal, is_running};
use crate::wait::poll;
use crate::{Connection, Request, Response, wait_for, wait_until};

/// Dropping it stops nginx, and fails the test if the log contains a crash, alert or panic that
/// matches no pattern passed to [`allow`](Self::allow).
#[derive(Debug)]
pub struct Nginx {
    instance: Instance,
    /// nginx runs as a daemon, because it ignores a binary upgrade otherwise.
    reaper: Option<ProcessGroupGuard>,
    /// The last element is the current master. Earlier elements predate a binary upgrade.
    masters: Vec<Pid>,
    allowed_log_patterns: Mutex<Vec<String>>,
}

/// Requests.
impl Nginx {
    /// `@ADDR@`.
    pub fn addr(&self) -> SocketAddr {
        self.instance.ports[0].addr()
    }

    /// `@ADDR2@`.
    pub fn addr2(&self) -> SocketAddr {
        self.instance.ports[1].addr()
    }

    /// `@ADDR3@`.
    pub fn addr3(&self) -> SocketAddr {
        self.instance.ports[2].addr()
    }

    pub fn url(&self, target: &str) -> String {
        format!("http://{}{target}", self.addr())
    }

    #[track_caller]
    pub fn connect(&self) -> Connection {
        Connection::open(self.addr())
    }

    /// Sends `request` on a new connection.
    #[track_caller]
    pub fn send(&self, request: &Request) -> Response {
        self.connect().send(request)
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Response {
        self.send(&Request::get(target))
    }

    /// Sends `request` `count` times sequentially, and returns the status codes.
    pub fn collect_statuses(&self, request: &Request, count: usize) -> Vec<u16> {
        (0..count).map(|_| self.send(request).status).collect()
    }
}

/// Files and logs.
impl Nginx {
    /// `@DIR@`.
    pub fn directory(&self) -> &Path {
        self.instance.directory.path()
    }

    /// The contents of the file `name` in `@DIR@`, or an empty string if it does not exist.
    pub fn read_file(&self, name: &str) -> String {
        self.instance.read(name)
    }

    /// The error log, at level `info`.
    pub fn read_error_log(&self) -> String {
        self.read_file("logs/error.log")
    }

    /// The lines of the error log that contain `text`.
    pub fn find_log_lines(&self, text: &str) -> Vec<String> {
        self.read_error_log()
            .lines()
            .filter(|line| line.contains(text))
            .map(str::to_owned)
            .collect()
    }

    /// Waits for a line of the error log that contains `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        wait_for(&format!("{text:?} in the log"), || {
            self.find_log_lines(text).pop()
        })
    }

    /// Excludes log lines that contain `text` from the error check on drop.
    pub fn allow_log_message(&self, text: impl Into<String>) {
        self.allowed_log_patterns.lock().unwrap().push(text.into());
    }

    /// The lines of `log` that report a crash, alert or panic and match no allowed pattern.
    pub fn find_error_lines<'a>(&self, log: &'a str) -> Vec<&'a str> {
        let allowed_log_patterns = self.allowed_log_patterns.lock().unwrap();
        log.lines()
            .filter(|line| {
                log::is_error_line(line)
                    && !allowed_log_patterns.iter().any(|text| line.contains(text))
            })
            .collect()
    }
}

/// Processes.
impl Nginx {
    pub(super) fn stopped(instance: Instance) -> Self {
        Self {
            instance,
            reaper: None,
            masters: Vec::new(),
            allowed_log_patterns: Mutex::default(),
        }
    }

    pub fn master_pid(&self) -> Pid {
        *self.masters.last().expect("nginx is not running")
    }

    /// The running workers of the current configuration.
    pub fn worker_pids(&self) -> Vec<Pid> {
        let mut workers = log::parse_current_workers(&self.read_error_log(), self.master_pid());
        workers.retain(|&worker| is_running(worker));
        workers
    }

    /// Sends `signal` to the master without waiting for its effect.
    pub fn send_signal(&self, signal: Signal) {
        process::send_signal(self.master_pid(), signal);
    }

    /// Sends SIGKILL to `worker`, and waits until the master has respawned it.
    pub fn kill_worker(&self, worker: Pid) {
        self.allow_log_message(format!("process {worker} exited on signal 9"));
        process::send_signal(worker, Signal::SIGKILL);
        wait_until("the worker to exit", || !is_running(worker));
        self.wait_for_workers();
    }

    /// Changes the placeholder `@name@` for the next check, reload or start.
    pub fn set(&mut self, name: &str, value: impl Display) -> &mut Self {
        self.instance
            .config
            .values
            .push((name.to_owned(), value.to_string()));
        self
    }

    /// Changes the `http` block for the next check, reload or start.
    pub fn set_http(&mut self, http: impl Into<String>) -> &mut Self {
        self.instance.config.http = http.into();
        self
    }

    /// Undoes [`Config::module`](super::Config::module) for the next start or binary upgrade.
    pub fn use_current_module(&mut self) -> &mut Self {
        self.instance.config.module = None;
        self
    }

    /// Runs `nginx -t` in this instance's directory.
    pub fn check(&self) -> ConfigCheckResult {
        self.instance.check()
    }

    /// Reloads, and waits until only new workers accept connections. Old workers may still be
    /// draining.
    #[track_caller]
    pub fn reload(&self) {
        self.try_reload().expect("nginx failed to reload");
    }

    /// Like [`reload`](Self::reload), but returns the `[emerg]` line if nginx rejects the
    /// configuration.
    pub fn try_reload(&self) -> Result<(), String> {
        let (old_workers, log_offset) = (self.worker_pids(), self.read_error_log().len());
        self.instance.write_config();
        self.send_signal(Signal::SIGHUP);
        wait_for("the reload", || {
            let new_log = self.read_error_log().split_off(log_offset);
            match new_log.lines().find(|line| line.contains("[emerg]")) {
                Some(line) => Some(Err(line.to_owned())),
                None => new_log.contains("start worker processes").then_some(Ok(())),
            }
        })
        .inspect_err(|line| self.allow_log_message(line))?;
        self.wait_for_workers();
        self.wait_for_graceful_shutdown(&old_workers);
        Ok(())
    }

    /// Starts a binary upgrade. Both binaries serve until [`finish_upgrade`](Self::finish_upgrade).
    pub fn start_upgrade(&mut self) {
        self.instance.write_config();
        self.send_signal(Signal::SIGUSR2);
        self.register_master();
    }

    /// Sends SIGQUIT to the old master, and waits until its workers stop accepting connections.
    pub fn finish_upgrade(&self) {
        let old_master = self.masters[self.masters.len() - 2];
        let workers = log::parse_current_workers(&self.read_error_log(), old_master);
        process::send_signal(old_master, Signal::SIGQUIT);
        self.wait_for_graceful_shutdown(&workers);
    }

    /// Fast shutdown (SIGTERM). Waits until every process has exited.
    pub fn stop(&mut self) {
        assert!(
            self.shut_down(Signal::SIGTERM),
            "nginx did not exit after SIGTERM"
        );
    }

    /// Graceful shutdown (SIGQUIT). Waits until every process has exited.
    pub fn quit(&mut self) {
        assert!(
            self.shut_down(Signal::SIGQUIT),
            "nginx did not exit after SIGQUIT"
        );
    }

    /// Sends SIGKILL to the whole process group.
    pub fn kill(&mut self) {
        self.reaper = None;
        assert!(
            self.shut_down(Signal::SIGKILL),
            "nginx did not exit after SIGKILL"
        );
    }

    /// Stops nginx if it is running, and starts it with the same directory and ports.
    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.try_start().expect("nginx failed to start");
    }

    /// Starts a stopped nginx. Returns its stderr on failure.
    pub fn try_start(&mut self) -> Result<(), String> {
        let _ = fs::remove_file(self.instance.path("logs/nginx.pid"));
        let (log_offset, stderr_offset) = (
            self.read_error_log().len(),
            self.read_file("logs/stderr").len(),
        );
        // stderr is a file because a wrapper would keep a pipe open until nginx exits.
        let stderr = File::options()
            .create(true)
            .append(true)
            .open(self.instance.path("logs/stderr"));
        let mut command = self.instance.command("logs/error.log");
        let status = command
            .stderr(stderr.expect("failed to write to the temporary directory"))
            .status()
            .expect("failed to run nginx");
        if !status.success() {
            let output = self.read_file("logs/stderr").split_off(stderr_offset);
            assert!(
                status.code().is_some(),
                "nginx crashed ({status}):\n{output}"
            );
            let new_log = self.read_error_log().split_off(log_offset) + &output;
            new_log
                .lines()
                .filter(|line| line.contains("[emerg]"))
                .for_each(|line| self.allow_log_message(line));
            return Err(output);
        }
        self.register_master();
        Ok(())
    }

    fn register_master(&mut self) {
        let master = wait_for("nginx's pid file", || {
            let pid = Pid::from_raw(self.read_file("logs/nginx.pid").trim().parse().ok()?);
            (!self.masters.contains(&pid)).then_some(pid)
        });
        self.masters.push(master);
        self.reaper
            .get_or_insert_with(|| ProcessGroupGuard::new(master));
        self.wait_for_workers();
    }

    fn wait_for_workers(&self) {
        wait_until("nginx's workers", || {
            self.worker_pids().len() == self.instance.config.workers
        });
    }

    fn wait_for_graceful_shutdown(&self, workers: &[Pid]) {
        wait_until("the old workers to stop accepting", || {
            let log = self.read_error_log();
            workers
                .iter()
                .all(|&worker| !is_running(worker) || log::has_stopped_accepting(&log, worker))
        });
    }

    /// Returns whether all processes exited after `signal` within the timeout. Kills any that
    /// remain.
    fn shut_down(&mut self, signal: Signal) -> bool {
        let mut processes = std::mem::take(&mut self.masters);
        // PIDs can be reused by unrelated processes, so also compare the process group.
        let group = processes.first().copied();
        let is_in_process_group = |&pid: &Pid| is_running(pid) && getpgid(Some(pid)).ok() == group;
        processes.retain(is_in_process_group);
        for &master in &processes {
            process::send_signal(master, signal);
        }
        processes.extend(log::parse_child_pids(&self.read_error_log()));
        let exit_result = poll(|| {
            processes.retain(is_in_process_group);
            processes.is_empty().then_some(())
        });
        self.reaper = None;
        exit_result.is_some()
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let has_stopped = self.shut_down(Signal::SIGTERM);
        let log = self.read_file("logs/stderr") + &self.read_error_log();
        if thread::panicking() {
            let lines: Vec<_> = log
                .lines()
                .filter(|line| !line.contains("[notice]"))
                .collect();
            let tail = lines[lines.len().saturating_sub(30)..].join("\n");
            eprintln!("--- last log lines of nginx at {}:\n{tail}", self.addr());
            return;
        }
        let error_lines = self.find_error_lines(&log);
        assert!(
            error_lines.is_empty(),
            "nginx logged:\n{}",
            error_lines.join("\n")
        );
        assert!(has_stopped, "nginx did not exit after SIGTERM");
    }
}
