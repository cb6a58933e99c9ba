//! One zone under conditions that the matrix does not generate.

use super::key::KeyKind::{BinaryAddress, Query};
use super::measurement::Measurement;
use super::row::{LimitKind, Row, Scenario, Zone};
use crate::keys::KeyDistribution::{Sequential, Uniform};

pub fn run_special_cases(round_count: usize) {
    let by_address = [Zone::new(LimitKind::Window("1h"), BinaryAddress)];
    let by_query = [Zone::new(LimitKind::Window("1h"), Query)];
    let persistent_zone = Zone {
        has_state_file: true,
        ..by_query[0]
    };
    let state_file = Row::new("`state=`, 1,000 keys", &[persistent_zone]);
    let eviction = Row {
        zone_size: "1m",
        ..Row::new("Only new keys, in a full zone of 1m", &by_query)
    };
    let contention = Row {
        worker_count: 2,
        ..Row::new("Two workers, one client", &by_address)
    };
    let unrelated_bans = Row {
        banned_keys: Vec::from_iter((0..100_000).map(|index| format!("banned {index}"))),
        ..Row::new("100,000 keys, while 100,000 others are banned", &by_query)
    };
    let banned_client = Row {
        banned_keys: vec!["127.0.0.1".to_owned()],
        scenario: Scenario::Refused { is_logged: false },
        ..Row::new("A whole refusal of a banned key", &by_address)
    };
    let logged_refusal = Row::new("A whole refusal, logged to /dev/null", &by_address)
        .with_scenario(Scenario::Refused { is_logged: true });

    println!("## Special cases\n");
    println!("| Case | `limit_req` | `quota=` | Ratio |\n| --- | ---: | ---: | ---: |");
    for (row, distribution) in [
        (state_file, Uniform(1000)),
        (eviction, Sequential(100_000)),
        (contention, Uniform(1)),
        (unrelated_bans, Uniform(100_000)),
        (banned_client, Uniform(1)),
        (logged_refusal, Uniform(1)),
    ] {
        let comparison = Measurement::new(&row, distribution, round_count).compare_cpu_time();
        println!(
            "| {} | {:.0} ns | {:.0} ns | {:.2} |",
            row.name,
            comparison.peer,
            comparison.module,
            comparison.get_ratio()
        );
    }
    println!();
}
