//! The environment that a master passes to the new binary in a binary upgrade.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};

use testbed::process::is_running;
use testbed::redis::Redis;
use testbed::{Config, Request, nginx_path, wait_until};

#[test]
fn worker_writable_memory_is_not_copied_to_the_environment() {
    // nginx executes its `argv[0]` on upgrade. This wrapper script saves the environment first.
    let script_directory = tempfile::tempdir().unwrap();
    let script_path = script_directory.path().join("nginx");
    let text = format!(
        r#"#!/bin/bash
           [[ $1 == -p ]] || shift
           /usr/bin/env >"$0.environment"
           exec -a "$0" "{}" "$@""#,
        nginx_path().display()
    );
    fs::write(&script_path, text).unwrap();
    fs::set_permissions(&script_path, Permissions::from_mode(0o755)).unwrap();

    let redis = Redis::start();
    let mut nginx = Config::new(format!(
        "origin_limit_redis main {} timeout=20s;
         origin_limit_zone all zone=api:64k quota=2r/h tier=origin redis=main;
         server {{ listen @ADDR@; location / {{ origin_limit zone=api; empty_gif; }} }}",
        redis.url()
    ))
    .wrapper(&format!("bash {}", script_path.display()))
    .start();
    assert_eq!(nginx.get("/").status, 200);

    let mut upgrade_and_check_environment = || {
        let old_master = nginx.master_pid();
        nginx.start_upgrade();
        nginx.finish_upgrade();
        // The new master ignores SIGUSR2 while the old master is running.
        wait_until("the old master to exit", || !is_running(old_master));
        let environment = fs::read_to_string(script_path.with_extension("environment")).unwrap();
        let mut module_variables = environment
            .lines()
            .filter(|line| line.starts_with("ORIGIN_LIMIT_"));
        let (name, value) = module_variables
            .next()
            .expect(&environment)
            .split_once('=')
            .unwrap();
        assert!(name.starts_with("ORIGIN_LIMIT_MEMBERSHIP_"), "{name}");
        assert!(
            value.parse::<u16>().is_ok() && module_variables.next().is_none(),
            "{environment}"
        );
        assert!(!environment.contains("INJECTED"), "{environment}");

        // Overwrite the inherited memfd, as a compromised worker could.
        let descriptors = fs::read_dir(format!("/proc/{}/fd", nginx.worker_pids()[0])).unwrap();
        let mut overwritten_count = 0;
        for path in descriptors.map(|descriptor| descriptor.unwrap().path()) {
            let target = fs::read_link(&path).unwrap_or_default();
            if target.to_string_lossy().starts_with("/memfd:") {
                let file = File::options().write(true).open(path).unwrap();
                let length = file.metadata().unwrap().len() as usize;
                let text = b"INJECTED=1\0".repeat(length);
                file.write_all_at(&text[..length], 0).unwrap();
                overwritten_count += 1;
            }
        }
        assert_eq!(overwritten_count, 1);
    };
    upgrade_and_check_environment();
    upgrade_and_check_environment();
    assert_eq!(nginx.collect_statuses(&Request::get("/"), 2), [200, 429]);
}
