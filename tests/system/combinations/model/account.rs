//! One key in one zone: its usage, ban and override, and the decision that they imply.

use jiff::civil::Date;
use jiff::{Timestamp, ToSpan};

use crate::combinations::scenario::*;

#[derive(Clone, Copy, Debug)]
pub struct Ban {
    pub end: u64,
    /// The duration of an automatic ban, which the next one doubles.
    pub automatic_duration: Option<u64>,
}

/// Times are Unix seconds.
#[derive(Clone, Debug, Default)]
pub struct Account {
    pub used: u64,
    pub credit: u64,
    /// The usage of a billing zone's previous period.
    pub previously_used: u64,
    /// The part of `used` that a killed worker had reserved or the API has set.
    pub has_unconfirmed_usage: bool,
    pub ban: Option<Ban>,
    /// The limit, and its end.
    pub limit_override: Option<(u64, u64)>,
    /// Each credit's idempotency key, and the number of periods that have ended since.
    pub idempotency_keys: Vec<(u8, usize)>,
    /// Refusals by Redis that a worker may still remember.
    pub refusal_count: usize,
}

/// Why a zone refuses a request. `wait` is in seconds, and `None` if no wait helps.
#[derive(Clone, Copy, Debug)]
pub struct Denial {
    pub reason: &'static str,
    pub wait: Option<u64>,
}

pub fn get_period_end(calendar: Calendar, now: u64) -> u64 {
    let local_time = Timestamp::from_second(now as i64)
        .unwrap()
        .in_tz(calendar.timezone)
        .unwrap();
    let is_first_day = |date: &Date| match calendar.period {
        Period::Day => true,
        Period::Week => date.weekday().to_monday_one_offset() == calendar.anchor,
        Period::Month => date.day() == calendar.anchor.min(date.days_in_month()),
    };
    let date = local_time
        .date()
        .series(1.day())
        .skip(1)
        .find(is_first_day)
        .unwrap();
    date.in_tz(calendar.timezone)
        .unwrap()
        .timestamp()
        .as_second() as u64
}

/// The plan of a request, or `None` if it is unlimited.
pub fn get_plan(zone: &Zone, plan: Plan) -> Option<u64> {
    match (zone.has_plans, plan, zone.kind) {
        (true, Plan::Unlimited, _) => None,
        (true, Plan::Number(1..), Kind::Rate) => Some(RAISED_RATE),
        (true, Plan::Number(number), _) => Some(number),
        (_, _, Kind::Rate) => Some(DEFAULT_RATE),
        _ => Some(zone.limit),
    }
}

impl Account {
    pub fn is_banned(&self, now: u64) -> bool {
        self.ban.is_some_and(|ban| ban.end > now)
    }

    pub fn get_override(&self, now: u64) -> Option<u64> {
        (self.limit_override)
            .filter(|&(_, end)| end > now)
            .map(|(limit, _)| limit)
    }

    /// `X-RateLimit-Limit`, or `None` if the key is unlimited.
    pub fn get_limit(&self, zone: &Zone, plan: Option<u64>, now: u64) -> Option<u64> {
        let limit = self.get_override(now).or(plan)?;
        Some(match zone.kind {
            Kind::Rate if limit > 0 => zone.limit,
            _ => limit + self.credit,
        })
    }

    /// The largest reservation of a meter, or `None` if the key is unlimited.
    pub fn get_max_reservation(&self, zone: &Zone, plan: Option<u64>, now: u64) -> Option<u64> {
        Some(self.get_limit(zone, plan, now)? - self.credit)
    }

    /// The highest usage that a request may reach now, without credit.
    pub fn get_capacity_in_force(&self, zone: &Zone, plan: Option<u64>, now: u64) -> Option<u64> {
        Some(Self::get_capacity(zone, self.get_override(now).or(plan)?))
    }

    /// The highest usage that a request may reach under `limit`, without credit.
    fn get_capacity(zone: &Zone, limit: u64) -> u64 {
        match zone.kind {
            Kind::Calendar(calendar) => limit + limit * calendar.overage_percent / 100,
            Kind::Rate if limit > 0 => zone.limit,
            _ => limit,
        }
    }

    /// The seconds until `cost` fits, if `limit` stays in force.
    fn get_wait_under(&self, zone: &Zone, limit: Option<u64>, cost: u64, now: u64) -> Option<u64> {
        let Some(limit) = limit else { return Some(0) };
        let capacity = Self::get_capacity(zone, limit);
        let excess = (self.used + cost).saturating_sub(capacity + self.credit);
        match zone.kind {
            _ if capacity + self.credit == 0 => None,
            _ if excess == 0 => Some(0),
            _ if cost > capacity || capacity == 0 => None,
            Kind::Window { seconds } => Some(seconds),
            Kind::Calendar(calendar) => Some(get_period_end(calendar, now) - now),
            Kind::Rate => Some(excess * DAY / limit),
            _ => Some(1),
        }
    }

    /// The seconds until a request of `cost` passes, with the ends of the ban and the override.
    pub fn get_wait(&self, zone: &Zone, plan: Option<u64>, cost: u64, now: u64) -> Option<u64> {
        let mut earliest = self.ban.map_or(0, |ban| ban.end.saturating_sub(now));
        if let Some((limit, end)) = self.limit_override.filter(|&(_, end)| end > now) {
            let wait = self.get_wait_under(zone, Some(limit), cost, now);
            match wait.map(|wait| wait.max(earliest)) {
                Some(wait) if wait < end - now => return Some(wait),
                _ => earliest = earliest.max(end - now),
            }
        }
        (self.get_wait_under(zone, plan, cost, now)).map(|wait| wait.max(earliest))
    }

    pub fn find_denial(
        &self,
        zone: &Zone,
        plan: Option<u64>,
        cost: u64,
        now: u64,
    ) -> Option<Denial> {
        let wait = self.get_wait(zone, plan, cost, now);
        let reason = match wait {
            Some(0) => return None,
            _ if self.is_banned(now) => "banned",
            None => "exceeds_limit",
            _ if self.get_override(now).is_some() => "over_override",
            _ => "over_limit",
        };
        Some(Denial { reason, wait })
    }

    pub fn start_automatic_ban(&mut self, first_duration: u64, now: u64) {
        let duration = (self.ban)
            .filter(|ban| now < ban.end + MAX_BAN)
            .and_then(|ban| ban.automatic_duration)
            .map_or(first_duration, |duration| MAX_BAN.min(2 * duration));
        self.ban = Some(Ban {
            end: now + duration,
            automatic_duration: Some(duration),
        });
    }

    /// Moves from `now` to `later`, which is at least `CLOCK_STEP` ahead.
    pub fn expire_usage(&mut self, zone: &Zone, now: u64, later: u64) {
        let Kind::Calendar(calendar) = zone.kind else {
            (self.used, self.has_unconfirmed_usage) = (0, false);
            return;
        };
        let mut period_end = get_period_end(calendar, now);
        while period_end <= later {
            self.previously_used = self.used;
            (self.used, self.credit, self.has_unconfirmed_usage) = (0, 0, false);
            self.idempotency_keys
                .iter_mut()
                .for_each(|(_, age)| *age += 1);
            period_end = get_period_end(calendar, period_end);
        }
    }
}
