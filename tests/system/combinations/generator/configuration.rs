//! Draws zones, locations and gates.

use super::{Generator, Profile};
use crate::combinations::scenario::*;

/// A limit that no scenario reaches.
const UNREACHABLE_LIMIT: u64 = 100_000;

impl Generator {
    pub(super) fn draw_configuration(&mut self) -> Configuration {
        let mut zones = Vec::from_iter((0..self.rng.usize(3..=6)).map(|_| self.draw_zone()));
        let shared_zones = zones.clone();
        let limit_count = self.rng.usize(..=2);
        let server_limits = self.draw_limits(&shared_zones, limit_count, Content::Proxy);
        let mut locations: Vec<Location> = Vec::new();
        for _ in 0..self.rng.usize(2..=4) {
            locations.push(self.draw_location(&shared_zones, &mut zones, locations.first()));
        }
        if crate::capabilities::is_declared("stream") && self.draw_percent(50) {
            locations.extend(self.draw_stream_server(&shared_zones));
        }
        Configuration {
            worker_count: self.rng.usize(1..=2),
            zones,
            server_limits,
            locations,
        }
    }

    pub(super) fn draw_zone_limit(&mut self, kind: Kind) -> u64 {
        match kind {
            Kind::Concurrency => self.rng.u64(1..=5),
            _ if self.draw_percent(40) => self.rng.u64(2..=10),
            _ => self.rng.u64(11..=60),
        }
    }

    fn draw_calendar(&mut self) -> Calendar {
        let timezones = ["UTC", "Europe/Berlin", "America/Los_Angeles", "Asia/Tokyo"];
        let mut index = self.rng.usize(..timezones.len());
        let local_time = self.start_time.in_tz(timezones[index]).unwrap();
        if local_time.hour() == 23 && local_time.minute() >= 50 {
            index = (index + 1) % timezones.len();
        }
        let (period, max_anchor) =
            self.choose_from(&[(Period::Day, 1), (Period::Week, 7), (Period::Month, 31)]);
        Calendar {
            period,
            timezone: timezones[index],
            anchor: self.rng.i8(1..=max_anchor),
            overage_percent: self.choose_from(&[0, 0, 20, 50]),
        }
    }

    fn draw_zone(&mut self) -> Zone {
        let kind = match self.rng.u8(..20) {
            0..5 => Kind::Window {
                seconds: self.choose_from(&[HOUR, DAY]),
            },
            5..11 => Kind::Calendar(self.draw_calendar()),
            11..15 => Kind::Rate,
            15..18 => Kind::Concurrency,
            18 => Kind::Delay,
            _ => Kind::Bandwidth {
                is_upload: self.draw_percent(30),
            },
        };
        self.draw_zone_of_kind(kind)
    }

    fn draw_zone_of_kind(&mut self, kind: Kind) -> Zone {
        use KeySource::*;
        let is_counted = !matches!(kind, Kind::Delay | Kind::Bandwidth { .. });
        let key = match is_counted {
            true => self.choose_from(&[
                Header, Bearer, Query, Cookie, Field, Field, Address, Address, Argument, Constant,
            ]),
            false => self.choose_from(&[Address, Constant]),
        };
        let profile = self.profile;
        let fallback = match profile {
            Profile::HealthyRedis => Some(Fallback::Auto),
            Profile::FailingRedis if is_counted && self.draw_percent(30) => Some(Fallback::Deny),
            Profile::FailingRedis => Some(Fallback::Allow),
            _ => None,
        }
        .filter(|_| self.draw_percent(60));
        let is_origin = kind != Kind::Delay && self.draw_percent(60);
        let can_have_slack = is_counted && kind != Kind::Concurrency;
        Zone {
            key,
            ignores_case: !matches!(key, Address | Argument | Constant) && self.draw_percent(50),
            kind,
            limit: self.draw_zone_limit(kind),
            tier: if is_origin { Tier::Origin } else { Tier::Edge },
            has_plans: is_counted && self.draw_percent(30),
            rejects_empty_key: key == Argument && self.draw_percent(50),
            ban_seconds: (is_counted && self.draw_percent(20))
                .then(|| self.choose_from(&[2 * HOUR, 30 * HOUR])),
            has_state_file: self.draw_percent(50),
            fallback,
            has_slack: can_have_slack && fallback == Some(Fallback::Auto) && self.draw_percent(20),
            size_kilobytes: 64,
        }
    }

    fn draw_limit(&mut self, index: usize, zone: &Zone, content: Content) -> Limit {
        use Meter::*;
        let is_quota = matches!(zone.kind, Kind::Window { .. } | Kind::Calendar(_));
        let can_settle = is_quota || zone.kind == Kind::Rate;
        let cost = match content {
            _ if !zone.is_counted() => Cost::Fixed(1),
            Content::LanguageModel if can_settle && self.draw_percent(70) => Cost::Metered {
                meter: self.choose_from(&[Tokens, InputTokens, OutputTokens, Price]),
                has_cutoff: self.draw_percent(30),
            },
            Content::WebSocket if is_quota && self.draw_percent(70) => Cost::Messages,
            _ if content != Content::Stream && self.draw_percent(30) => Cost::Variable,
            _ => Cost::Fixed(self.choose_from(&[1, 1, 2]).min(zone.limit)),
        };
        Limit {
            zone: index,
            cost,
            has_settle: can_settle
                && content != Content::Stream
                && matches!(cost, Cost::Fixed(_) | Cost::Variable)
                && self.draw_percent(35),
            is_dry_run: self.draw_percent(15),
        }
    }

    fn draw_limits(&mut self, zones: &[Zone], count: usize, content: Content) -> Vec<Limit> {
        let mut indices = Vec::from_iter(0..zones.len());
        self.rng.shuffle(&mut indices);
        (indices.into_iter().take(count))
            .map(|index| self.draw_limit(index, &zones[index], content))
            .collect()
    }

    fn draw_block(&mut self, limits: Vec<Limit>) -> Block {
        Block {
            limits,
            is_dry_run: self.draw_percent(8),
            has_bypass: self.draw_percent(30),
            status: self.draw_percent(25).then(|| self.choose_from(&[420, 509])),
        }
    }

    /// `target` is location 0, unless that is being drawn.
    fn draw_location(
        &mut self,
        shared_zones: &[Zone],
        zones: &mut Vec<Zone>,
        target: Option<&Location>,
    ) -> Location {
        use {Content::*, Redirect::*};
        let content = match target {
            None => self.choose_from(&[Proxy, Proxy, Return]),
            Some(_) => {
                self.choose_from(&[Proxy, Proxy, Proxy, LanguageModel, LanguageModel, WebSocket])
            }
        };
        let limit_count = self.choose_from(&[0, 1, 2, 2, 3, 3, 4]);
        let limits = self.draw_limits(shared_zones, limit_count, content);
        let redirect = target
            .filter(|_| content == Proxy && self.draw_percent(50))
            .map(|target| match target.gate {
                Some(_) => self.choose_from(&[TryFiles, Accel, BackendError]),
                None => self.choose_from(&[TryFiles, Accel, BackendError, Refusal]),
            });
        let can_have_gate = matches!(content, Proxy | LanguageModel) && redirect != Some(TryFiles);
        let gate = (can_have_gate && self.draw_percent(50)).then(|| {
            match target.is_some() && self.draw_percent(45) {
                true => self.draw_gate_with_queue(zones, content),
                false => self.draw_gate(shared_zones, zones, content),
            }
        });
        Location {
            content,
            is_off: limits.is_empty() && self.draw_percent(30),
            block: self.draw_block(limits),
            has_auth_request: content != Return && self.draw_percent(25),
            header_style: HeaderStyle {
                has_x_ratelimit: self.draw_percent(85),
                has_tier: self.draw_percent(85),
                draft: self.choose_from(&[None, Some(10), Some(12)]),
            },
            gate,
            redirect,
        }
    }

    /// Adds a zone that one gate has to itself, and that refuses only at its `limit`.
    fn add_gate_zone(&mut self, zones: &mut Vec<Zone>, kind: Kind, limit: u64) -> usize {
        let zone = self.draw_zone_of_kind(kind);
        zones.push(Zone {
            key: KeySource::Constant,
            ignores_case: false,
            limit,
            has_plans: false,
            rejects_empty_key: false,
            ban_seconds: None,
            fallback: (zone.fallback).map(|fallback| match fallback {
                Fallback::Deny => Fallback::Allow,
                _ => fallback,
            }),
            ..zone
        });
        zones.len() - 1
    }

    fn draw_gate(
        &mut self,
        shared_zones: &[Zone],
        zones: &mut Vec<Zone>,
        content: Content,
    ) -> Gate {
        let limit_count = self.rng.usize(1..=3);
        let mut limits = self.draw_limits(shared_zones, limit_count, content);
        limits.retain(|limit| !matches!(zones[limit.zone].kind, Kind::Bandwidth { .. }));
        if limits.is_empty() {
            let index = self.add_gate_zone(zones, Kind::Rate, 30);
            limits.push(self.draw_limit(index, &zones[index], content));
        }
        let block = self.draw_block(limits);
        self.draw_retries(block, None, zones)
    }

    fn draw_gate_with_queue(&mut self, zones: &mut Vec<Zone>, content: Content) -> Gate {
        let slot_count = self.rng.u64(1..=2);
        let slots = Limit {
            zone: self.add_gate_zone(zones, Kind::Concurrency, slot_count),
            cost: Cost::Fixed(1),
            has_settle: false,
            is_dry_run: false,
        };
        let kinds = [
            Kind::Window { seconds: HOUR },
            Kind::Calendar(self.draw_calendar()),
        ];
        let kind = self.choose_from(&kinds);
        let index = self.add_gate_zone(zones, kind, UNREACHABLE_LIMIT);
        let limits = vec![slots, self.draw_limit(index, &zones[index], content)];
        let queue = Queue {
            capacity: self.rng.usize(1..=3),
            has_priorities: self.draw_percent(50),
            fair_by: self.choose_from(&[None, None, Some("requests"), Some("time")]),
        };
        let block = self.draw_block(limits);
        self.draw_retries(block, Some(queue), zones)
    }

    fn draw_retries(&mut self, block: Block, queue: Option<Queue>, zones: &mut Vec<Zone>) -> Gate {
        let has_retries = self.draw_percent(60);
        let retry_zone = (has_retries && self.draw_percent(50))
            .then(|| self.add_gate_zone(zones, Kind::Window { seconds: HOUR }, 2));
        Gate {
            block,
            queue,
            has_retries,
            retry_zone,
        }
    }

    fn draw_stream_server(&mut self, shared_zones: &[Zone]) -> Option<Location> {
        let mut limits = self.draw_limits(shared_zones, usize::MAX, Content::Stream);
        limits.retain(|limit| {
            let zone = &shared_zones[limit.zone];
            matches!(zone.key, KeySource::Address | KeySource::Constant) && !zone.has_plans
        });
        (!limits.is_empty()).then(|| Location {
            content: Content::Stream,
            block: Block {
                limits,
                is_dry_run: self.draw_percent(8),
                has_bypass: false,
                status: Some(503),
            },
            is_off: false,
            has_auth_request: false,
            header_style: HeaderStyle {
                has_x_ratelimit: false,
                has_tier: false,
                draft: None,
            },
            gate: None,
            redirect: None,
        })
    }
}
