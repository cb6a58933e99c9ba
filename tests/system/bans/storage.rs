//! Bans and overrides persist through the same events as usage counters.

use std::collections::HashSet;

use super::*;

fn create_bans_and_override(nginx: &Nginx) {
    assert_eq!(send_requests(nginx, "automatic", 2), [200, 429]);
    call_api(nginx, "reset", json!({"key": "automatic"}));
    call_api(nginx, "ban", json!({"key": "manual", "for": "1h"}));
    call_api(
        nginx,
        "override",
        json!({"key": "partner", "limit": 1_000, "for": "1h"}),
    );
}

#[track_caller]
fn assert_bans_and_override_exist(nginx: &Nginx) {
    for key in ["automatic", "manual"] {
        assert!((3_400..=3_600).contains(&get_retry_after(nginx, key)));
    }
    assert_eq!(
        nginx
            .get("/?key=partner")
            .parse_integer_header("X-RateLimit-Limit"),
        1_000
    );
    assert_eq!(list_bans(nginx).len(), 2);
}

fn send_unique_keys(nginx: &Nginx, key_range: std::ops::Range<usize>, requests_per_key: usize) {
    let requests =
        key_range.flat_map(|key| vec![Request::get(format!("/?key=flood{key}")); requests_per_key]);
    for batch in requests.collect::<Vec<_>>().chunks(500) {
        nginx.connect().send_pipelined(batch);
    }
}

#[test]
fn preserves_bans_and_overrides_across_reload_resize_and_eviction() {
    let mut nginx = build_site_config("quota=1r/m tier=origin ban=1h").start();
    create_bans_and_override(&nginx);
    for size in ["1m", "2m", "64k"] {
        nginx.set("SIZE", size).reload();
        assert_bans_and_override_exist(&nginx);
    }
    send_unique_keys(&nginx, 0..8_000, 1);
    assert!(get_metric(&nginx, "live_evictions_total") > 1_000.0);
    assert_bans_and_override_exist(&nginx);
}

#[test]
fn restores_bans_and_overrides_from_state_file_after_crash_resize_and_upgrade() {
    let mut nginx =
        build_site_config("quota=1r/m tier=origin ban=1h state=@DIR@/api.state").start();
    create_bans_and_override(&nginx);
    nginx.kill();
    nginx.try_start().unwrap();
    assert_bans_and_override_exist(&nginx);
    nginx.set("SIZE", "2m").restart();
    assert_bans_and_override_exist(&nginx);
    nginx.start_upgrade();
    nginx.finish_upgrade();
    assert_bans_and_override_exist(&nginx);
}

#[test]
fn preserves_manual_ban_when_table_overflows_and_paginates_list() {
    let nginx = build_site_config("quota=1r/m ban=1h")
        .set("SIZE", "64k")
        .start();
    call_api(&nginx, "ban", json!({"key": "manual", "for": "10m"}));
    call_api(
        &nginx,
        "override",
        json!({"key": "partner", "limit": 9, "for": "10m"}),
    );
    send_unique_keys(&nginx, 0..2_500, 2);
    assert_eq!(
        call_api(&nginx, "lookup", json!({"key": "manual"}))["ban"]["automatic"],
        false
    );

    let (mut ids, mut override_count) = (HashSet::new(), 0);
    let mut page = call_api(&nginx, "bans", json!({"page_size": 300}));
    loop {
        let rows = page["bans"].as_array().unwrap();
        assert!(rows.len() <= 300 && rows.iter().all(|row| ids.insert(row["id"].to_string())));
        override_count += page["overrides"].as_array().unwrap().len();
        if page["next"].is_null() {
            break;
        }
        page = call_api(
            &nginx,
            "bans",
            json!({"page_size": 300, "cursor": page["next"]}),
        );
    }
    assert!(ids.len() >= 768 && page["total_bans"] == ids.len() && override_count == 1);
}
