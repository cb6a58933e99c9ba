//! `notify=`: logs when a key's usage first reaches a percentage of its limit in a period.

use std::fmt::Arguments;

use jiff::Timestamp;

use crate::admission::check_state::{CheckState, Source};
use crate::admission::event_loop::EventLoop;
use crate::admission::stages::Stages;
use crate::admission::zone::{Hook, Zone};
use crate::fleet::RowCommand;

pub struct Notifications {
    pub write_log: fn(Arguments),
}

impl Hook for Notifications {
    fn get_stages(&self) -> Stages {
        Stages::FINAL_COST
    }

    fn on_final_cost(&self, zone: &'static Zone, check: &CheckState, events: &dyn EventLoop) {
        let (rows, calendar) = (zone.table.billing_rows(), check.rule.expect_calendar());
        let Some(summary) = rows
            .read_summary(check.row_key())
            .filter(|summary| summary.used > 0)
        else {
            return;
        };
        let (limit, thresholds) = (
            calendar.limit() + summary.credit,
            &zone.spec.billing.thresholds,
        );
        let reached_count =
            thresholds.partition_point(|&percent| summary.used * 100 >= limit * u64::from(percent));
        let reached_mask = ((1u16 << reached_count) - 1) as u8;
        if reached_mask & !summary.notified == 0 || calendar.is_unlimited() {
            return;
        }

        let new_mask = rows.update(
            check.id.0,
            zone.rule.expect_calendar(),
            events.wall_time(),
            |row| {
                let new_mask = if row.current.end == summary.end {
                    reached_mask & !row.current.notified
                } else {
                    0
                };
                row.current.notified |= new_mask;
                new_mask
            },
        );
        if new_mask == 0 {
            return;
        }
        let (write_log, name) = (self.write_log, zone.find_key_name(check.id, None));
        let log_events = move |mask: u8| {
            let (used, end) = (
                summary.used,
                Timestamp::from_millisecond(summary.end as i64).unwrap_or_default(),
            );
            for index in (0..reached_count).filter(|index| mask >> index & 1 == 1) {
                let (zone, percent) = (zone.name(), thresholds[index]);
                write_log(format_args!(
                    "a key of zone \"{zone}\" has used {percent}% of its limit: {used} of {limit} until {end}, {name}"
                ));
            }
        };
        match zone.redis().zip(zone.send_row_command(
            check.id,
            RowCommand::Notify(new_mask),
            events,
        )) {
            None => log_events(new_mask),
            Some((redis, update)) => redis.fleet.spawn(async move {
                // Without a reply, a repeated event is better than a lost one.
                let (source, first_mask) = update.await;
                log_events(if source == Source::Fallback {
                    new_mask
                } else {
                    first_mask
                });
            }),
        }
    }
}
