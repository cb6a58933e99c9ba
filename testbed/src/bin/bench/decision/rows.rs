//! The rows of the matrix: fixed configurations, and pseudorandom ones from a seed.

use fastrand::Rng;

use super::key::KeyKind::{self, BinaryAddress, ModuleAddress, ModuleHeader, Query};
use super::row::LimitKind::{Calendar, Concurrency, Guard, Rate, Window};
use super::row::{Cost, Row, Scenario, Zone};

const MAX_ZONE_COUNT: usize = 8;

pub fn list_fixed_rows() -> Vec<Row> {
    let [quota, calendar, rate, concurrency] =
        [Window("1h"), Calendar, Rate, Concurrency].map(|kind| Zone::new(kind, BinaryAddress));
    let readme_zones = [
        Zone::new(Guard(1), ModuleAddress),
        Zone::new(Window("1m"), ModuleHeader).with_origin_tier(),
    ];
    let origin = quota.with_origin_tier();
    let refused = Scenario::Refused { is_logged: false };
    vec![
        Row::new("readme", &readme_zones),
        Row::new("two-rates", &[rate, rate]),
        Row::new("rate-concurrency", &[rate, concurrency]),
        Row::new("eight-zones", &[quota, rate].repeat(MAX_ZONE_COUNT / 2)),
        Row::new("quota", &[quota]),
        Row::new("calendar", &[calendar]),
        Row::new("rate", &[rate]),
        Row::new("concurrency", &[concurrency]),
        Row::new("origin", &[origin]),
        Row::new("refusal", &[quota]).with_scenario(refused),
        Row::new("origin-refusal", &[origin]).with_scenario(refused),
        Row::new("dry-run", &[quota]).with_scenario(Scenario::DryRun),
        Row::new("lua", &[Zone::new(Window("1h"), Query)]).with_scenario(Scenario::Lua),
        Row::new("control", &[rate]).with_scenario(Scenario::Control),
    ]
}

/// Zone counts cycle from 1 to 8, so that every seed covers them equally.
/// A row depends on `seed` and its index, and not on `row_count`.
pub fn generate_rows(seed: u64, row_count: usize) -> Vec<Row> {
    let mut rng = Rng::with_seed(seed);
    let generate_row = |index: usize| {
        let zone_count = index % MAX_ZONE_COUNT + 1;
        let zones = Vec::from_iter((0..zone_count).map(|_| generate_zone(&mut rng)));
        Row {
            log_variable_count: choose_value(&mut rng, &[0, 0, 1, 4]),
            ..Row::new(&format!("random-{}", index + 1), &zones)
        }
    };
    (0..row_count).map(generate_row).collect()
}

fn generate_zone(rng: &mut Rng) -> Zone {
    let window = choose_value(rng, &["1m", "1h"]);
    let kind = choose_value(rng, &[Window(window), Calendar, Rate, Concurrency]);
    let mut zone = Zone::new(kind, choose_value(rng, &KeyKind::ALL));
    zone.is_origin = rng.bool();
    zone.has_plan = rng.f32() < 0.25;
    zone.has_ban = rng.f32() < 0.25;
    if rng.f32() < 0.25 {
        zone.cost = choose_value(rng, &[Cost::Constant, Cost::Mapped]);
    }
    if rng.f32() < 0.25 && kind != Concurrency {
        let reserved = zone.get_reserved_cost();
        zone.final_cost = Some(rng.usize(reserved - 1..=reserved + 1));
    }
    zone
}

fn choose_value<T: Copy>(rng: &mut Rng, values: &[T]) -> T {
    values[rng.usize(..values.len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_rows(seed: u64, row_count: usize) -> Vec<String> {
        let rows = generate_rows(seed, row_count);
        rows.iter().map(Row::format_zones).collect()
    }

    #[test]
    fn derives_rows_from_seed_and_index_only() {
        assert_eq!(format_rows(1, 8), format_rows(1, 16)[..8]);
        assert_ne!(format_rows(1, 8), format_rows(2, 8));
    }
}
