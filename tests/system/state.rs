//! `state=`: counts that persist across restarts.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use testbed::{Backend, Config, Nginx, Request, wait_until};

const STATE_FILE_NAME: &str = "daily.state";

fn build_config() -> Config {
    Config::new(
        "origin_limit_zone @KEY@ zone=daily:@SIZE@ @LIMIT@ tier=origin @STATE@;
         server {
             listen @ADDR@;
             location / { origin_limit zone=daily; add_header X-Worker $pid; empty_gif; }
             @EXTRA_DIRECTIVES@
         }",
    )
    .set("KEY", "$arg_key")
    .set("SIZE", "64k")
    .set("LIMIT", "quota=1000r/d")
    .set("STATE", "state=daily.state")
    .set("EXTRA_DIRECTIVES", "")
    .workers(2)
}

fn build_request() -> Request {
    Request::get("/?key=a-secret-key")
}

/// Sends one request, and returns the number of permits used, including its own.
fn charge_and_get_usage(nginx: &Nginx) -> u64 {
    let response = nginx.send(&build_request());
    response.parse_integer_header("X-RateLimit-Limit")
        - response.parse_integer_header("X-RateLimit-Remaining")
}

fn read_state_file(nginx: &Nginx) -> Vec<u8> {
    fs::read(nginx.directory().join(STATE_FILE_NAME)).unwrap()
}

fn list_state_files(nginx: &Nginx) -> Vec<String> {
    let names = fs::read_dir(nginx.directory())
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.retain(|name| name.contains(".state"));
    names.sort();
    names
}

#[test]
fn counts_persist_across_restart_and_sigkill() {
    let mut nginx = build_config().start();
    assert_eq!(charge_and_get_usage(&nginx), 1);
    nginx.restart();
    assert_eq!(charge_and_get_usage(&nginx), 2);
    nginx.kill();
    nginx.try_start().unwrap();
    assert_eq!(charge_and_get_usage(&nginx), 3);
}

#[test]
fn window_expires_while_nginx_is_stopped() {
    let mut nginx = build_config().set("LIMIT", "quota=10 window=300ms").start();
    assert_eq!(charge_and_get_usage(&nginx), 1);
    nginx.stop();
    std::thread::sleep(std::time::Duration::from_millis(310));
    nginx.restart();
    assert_eq!(charge_and_get_usage(&nginx), 1);
}

#[test]
fn state_file_has_mode_0600_and_no_plaintext_key() {
    let nginx = build_config().start();
    charge_and_get_usage(&nginx);
    let mode = fs::metadata(nginx.directory().join(STATE_FILE_NAME))
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o777, 0o600);
    assert!(
        !read_state_file(&nginx)
            .windows(6)
            .any(|bytes| bytes == b"secret")
    );
}

#[test]
fn old_and_new_workers_share_the_counts_during_a_binary_upgrade() {
    let mut nginx = build_config().start();
    let mut old_worker_connection = nginx.connect();
    let mut get_remaining_from_old_worker = || {
        old_worker_connection
            .send(&build_request())
            .parse_integer_header("X-RateLimit-Remaining")
    };
    assert_eq!(get_remaining_from_old_worker(), 999);
    nginx.start_upgrade();

    let (new_workers, mut sent_count) = (nginx.worker_pids(), 1);
    wait_until("a new worker to respond", || {
        let responses = testbed::run_concurrently(8, |_| nginx.send(&build_request()));
        sent_count += 8;
        let mut workers = responses
            .iter()
            .map(|response| response.parse_integer_header("X-Worker"));
        workers.any(|worker| new_workers.iter().any(|new| new.as_raw() as u64 == worker))
    });
    assert_eq!(get_remaining_from_old_worker(), 1000 - sent_count - 1);
    nginx.finish_upgrade();
    assert_eq!(charge_and_get_usage(&nginx), sent_count + 2);
}

#[test]
fn slots_persist_across_binary_upgrade_and_are_released_after_crash() {
    let (backend, _latch) = Backend::start_blocking();
    let blocking_location = format!(
        "location /hold {{ origin_limit zone=daily; proxy_pass http://{}; }}",
        backend.addr()
    );
    let mut nginx = build_config()
        .set("LIMIT", "concurrency=5")
        .set("EXTRA_DIRECTIVES", blocking_location)
        .start();
    let mut blocked_connection = nginx.connect();
    blocked_connection.write(&Request::get("/hold?key=a-secret-key"));
    wait_until("the request to reach the backend", || {
        backend.in_flight_count() == 1
    });
    nginx.start_upgrade();
    nginx.finish_upgrade();
    assert_eq!(charge_and_get_usage(&nginx), 2);
    nginx.kill();
    nginx.try_start().unwrap();
    assert_eq!(charge_and_get_usage(&nginx), 1);
}

#[test]
fn restores_removed_zone_while_old_workers_drain() {
    let (backend, _latch) = Backend::start_blocking();
    let blocking_location = format!("location /hold {{ proxy_pass http://{}; }}", backend.addr());
    let mut nginx = build_config()
        .set("EXTRA_DIRECTIVES", blocking_location)
        .start();
    assert_eq!(charge_and_get_usage(&nginx), 1);
    let mut blocked_connection = nginx.connect();
    blocked_connection.write(&Request::get("/hold"));
    wait_until("the request to reach the backend", || {
        backend.in_flight_count() == 1
    });
    nginx.set("KEY", "$uri").set("STATE", "").reload();
    nginx
        .set("KEY", "$arg_key")
        .set("STATE", "state=daily.state")
        .reload();
    assert_eq!(charge_and_get_usage(&nginx), 2);
}

#[test]
fn resize_preserves_counts() {
    let mut nginx = build_config().start();
    assert_eq!(charge_and_get_usage(&nginx), 1);
    nginx.set("SIZE", "1m").reload();
    assert_eq!(charge_and_get_usage(&nginx), 2);
    assert!(read_state_file(&nginx).len() > 1_000_000);
    nginx.set("SIZE", "32k").restart();
    assert_eq!(charge_and_get_usage(&nginx), 3);
    nginx.restart();
    assert_eq!(charge_and_get_usage(&nginx), 4);
    assert_eq!(list_state_files(&nginx), [STATE_FILE_NAME]);
}

#[test]
fn reload_migrates_counts_between_memory_and_state_file() {
    let mut nginx = build_config().set("STATE", "").start();
    assert_eq!(charge_and_get_usage(&nginx), 1);
    nginx.set("STATE", "state=daily.state").reload();
    nginx.restart();
    assert_eq!(charge_and_get_usage(&nginx), 2);
    fs::remove_file(nginx.directory().join(STATE_FILE_NAME)).unwrap();
    nginx.reload();
    nginx.restart();
    assert_eq!(charge_and_get_usage(&nginx), 3);
    nginx.set("STATE", "").reload();
    assert_eq!(charge_and_get_usage(&nginx), 4);
}

#[test]
fn incompatible_state_files_are_renamed_to_distinct_backups() {
    let mut nginx = build_config().set("LIMIT", "quota=1000r/h").start();
    charge_and_get_usage(&nginx);
    let mut backups = Vec::new();
    for (limit, backup_name) in [("r/m", "daily.state.old"), ("r/h", "daily.state.old.2")] {
        nginx.stop();
        backups.push((backup_name, read_state_file(&nginx)));
        nginx.set("LIMIT", format!("quota=1000{limit}")).restart();
        assert_eq!(charge_and_get_usage(&nginx), 1);
        assert!(nginx.wait_for_log(backup_name).contains("[warn]"));
    }
    for (backup_name, original_bytes) in backups {
        let backup_bytes = fs::read(nginx.directory().join(backup_name)).unwrap();
        assert_eq!(backup_bytes[256..], original_bytes[256..]);
    }
}

#[test]
fn daily_window_survives_new_key_text_and_rejects_other_window() {
    let mut nginx = build_config().start();
    charge_and_get_usage(&nginx);
    nginx.set("KEY", "${arg_key}$arg_absent").restart();
    assert_eq!(charge_and_get_usage(&nginx), 2);
    let check = nginx.set("LIMIT", "quota=1000r/h").check();
    assert!(
        !check.ok && check.output.contains("a window of 24h"),
        "{}",
        check.output
    );
}

#[test]
fn config_check_and_failed_reload_do_not_modify_state_files() {
    let mut nginx = build_config().start();
    charge_and_get_usage(&nginx);
    assert!(nginx.set("SIZE", "1m").check().ok);
    assert!(
        nginx
            .set("EXTRA_DIRECTIVES", "origin_limit zone=unknown;")
            .try_reload()
            .is_err()
    );
    // nginx logs the error before it frees the refused configuration.
    testbed::wait_until("the temporary state file to be removed", || {
        list_state_files(&nginx) == [STATE_FILE_NAME]
    });
    assert_eq!(charge_and_get_usage(&nginx), 2);

    nginx.stop();
    let original_bytes = read_state_file(&nginx);
    assert!(
        nginx
            .set("EXTRA_DIRECTIVES", "")
            .set("KEY", "$uri")
            .check()
            .ok
    );
    assert!(nginx.set("STATE", "state=other.state").check().ok);
    assert_eq!(
        (read_state_file(&nginx), list_state_files(&nginx)),
        (original_bytes, vec![STATE_FILE_NAME.to_owned()])
    );
}

#[test]
fn truncated_state_file_fails_startup_and_is_not_modified() {
    let mut nginx = build_config().start();
    nginx.stop();
    let truncated_bytes = read_state_file(&nginx)[..30_000].to_vec();
    fs::write(nginx.directory().join(STATE_FILE_NAME), &truncated_bytes).unwrap();
    for message in [nginx.check().output, nginx.try_start().unwrap_err()] {
        assert!(message.contains("daily.state is damaged"), "{message}");
    }
    assert_eq!(read_state_file(&nginx), truncated_bytes);
}

#[test]
fn second_nginx_cannot_open_a_locked_state_file() {
    let first_nginx = build_config().start();
    assert_eq!(charge_and_get_usage(&first_nginx), 1);
    let state = format!(
        "state={}",
        first_nginx.directory().join(STATE_FILE_NAME).display()
    );
    let message = build_config()
        .set("STATE", state)
        .try_start()
        .err()
        .unwrap();
    assert!(message.contains("in use by another nginx"), "{message}");
    assert_eq!(charge_and_get_usage(&first_nginx), 2);
}

#[test]
fn failed_allocation_preserves_the_existing_state_file() {
    // RLIMIT_FSIZE makes the file allocation fail, which simulates a full disk.
    let size_limited_config =
        build_config().wrapper("env --ignore-signal=XFSZ prlimit --fsize=2000000");
    let mut nginx = size_limited_config.start();
    assert_eq!(charge_and_get_usage(&nginx), 1);
    let message = nginx.set("SIZE", "4m").try_reload().unwrap_err();
    assert!(
        message.contains("daily.state cannot be used: File too large"),
        "{message}"
    );
    assert_eq!(list_state_files(&nginx), [STATE_FILE_NAME]);
    nginx.set("SIZE", "64k").restart();
    assert_eq!(charge_and_get_usage(&nginx), 2);
}

#[test]
fn invalid_state_path_fails_the_config_check() {
    for (state, expected_error) in [
        ("state=missing/daily.state", "No such file"),
        ("state=logs", "Is a directory"),
        ("state=nginx.conf", "not a state file"),
        (
            "state=a; origin_limit_zone $uri zone=b:1m rate=1r/s state=a",
            "its own file",
        ),
    ] {
        let check = build_config().set("STATE", state).check();
        assert!(
            !check.ok && check.output.contains(expected_error),
            "{}",
            check.output
        );
    }
}
