//! Reads and changes the bans and overrides in this node's memory.

use crate::admission::event_loop::{EventLoop, Requester};
use crate::admission::key_id::KeyId;
use crate::admission::zone::Zone;
use crate::config::ZoneLimit;
use crate::fleet::Topic;
use crate::limiter::bans::{Ban, BanCause, BanTables, Override, TableFull};
use crate::limiter::pacing::Bandwidth;
use crate::limiter::{DAY, KeyName, Millis, Permits, Rule, SECOND, Window};

/// A write to one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Reset,
    Ban(Ban),
    Unban,
    Override(Override),
    EndOverride,
}

impl Change {
    pub(super) fn topic(self) -> Option<Topic> {
        match self {
            Self::Reset => None,
            Self::Ban(_) | Self::Unban => Some(Topic::Ban),
            Self::Override(_) | Self::EndOverride => Some(Topic::Override),
        }
    }
}

/// The ban and the override of one key.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Restrictions {
    pub ban: Option<Ban>,
    pub limit: Option<Override>,
}

impl Zone {
    #[inline]
    pub fn bans(&self) -> &BanTables<'_> {
        self.table.storage.memory().bans()
    }

    /// Returns the `now` argument for [`Self::bans`].
    #[inline]
    pub fn get_ban_time(&self, events: &dyn EventLoop) -> Millis {
        self.table.storage.to_zone_time(events.now())
    }

    /// Returns false only if no key has a ban or an override.
    #[inline(always)]
    pub fn may_have_restrictions(&self, events: &dyn EventLoop) -> bool {
        self.bans().may_apply(self.get_ban_time(events))
    }

    #[inline(always)]
    pub fn get_restrictions(&self, id: KeyId, events: &dyn EventLoop) -> Restrictions {
        let (key, now) = (id.to_fingerprint(), self.get_ban_time(events));
        Restrictions {
            ban: self.bans().get_ban(key, now),
            limit: self.bans().get_override(key, now),
        }
    }

    /// Whether `key` has a ban or an override, which apply even under an unlimited plan.
    pub fn has_restrictions(&self, key: &[u8], events: &dyn EventLoop) -> bool {
        self.may_have_restrictions(events) && self.is_restricted(self.identify_key(key).1, events)
    }

    /// Whether the key with `id` has a ban or an override.
    pub fn is_restricted(&self, id: KeyId, events: &dyn EventLoop) -> bool {
        self.get_restrictions(id, events) != Restrictions::default()
    }

    /// Returns `rule` with `limit`, which is in the unit of the zone's configuration.
    pub fn replace_limit(&self, rule: &Rule, limit: Permits) -> Rule {
        // A bandwidth changes the cost of bytes, and not the rule.
        if self.spec.bandwidth().is_some() {
            return *rule;
        }
        let periods_per_day = self.get_rate_period().map_or(1, |period| DAY / period);
        rule.with_plan(Some(limit.min(self.get_max_limit()) * periods_per_day))
    }

    /// Returns the maximum `limit` for [`Self::replace_limit`].
    pub fn get_max_limit(&self) -> Permits {
        if self.spec.bandwidth().is_some() {
            return Bandwidth::MAX_BYTES_PER_SECOND;
        }
        (self.get_rate_period()).map_or(self.rule.max_cost(), |_| Window::MAX_LIMIT.into())
    }

    fn get_rate_period(&self) -> Option<Millis> {
        match self.spec.limit? {
            ZoneLimit::Rate(rate) => Some(rate.period),
            ZoneLimit::Quota(_)
            | ZoneLimit::Calendar(_)
            | ZoneLimit::Concurrency(_)
            | ZoneLimit::Bandwidth(_) => None,
        }
    }

    /// Stores and publishes a manual change, but changes no usage. Returns whether it replaced an
    /// active ban or override.
    pub fn apply_change(
        &self,
        change: Change,
        name: &KeyName,
        events: &dyn EventLoop,
    ) -> Result<bool, TableFull> {
        let (id, Some(topic)) = (KeyId(name.id), change.topic()) else {
            return Ok(false);
        };
        // The cached time could precede a change that another node has confirmed.
        events.refresh_clock();
        let (key, context) = (id.to_fingerprint(), self.create_write_context(events));
        let (ttl_ms, limit) = match change {
            Change::Ban(ban) => (ban.ttl_ms, 0),
            Change::Override(Override { ttl_ms, limit }) => (ttl_ms, limit),
            Change::Reset | Change::Unban | Change::EndOverride => (0, 0),
        };
        let was_active = match topic == Topic::Ban {
            true => self.bans().set_ban(key, ttl_ms, name, context),
            false => (self.bans()).set_override(key, Override { ttl_ms, limit }, name, context),
        }?;
        self.publish(topic, id, events);
        Ok(was_active)
    }

    pub fn log_change(&self, change: Change, name: &KeyName, requester: &dyn Requester) {
        let key = format!("a key of zone \"{}\"", self.name());
        let action = match change {
            Change::Reset => format!("reset {key}"),
            Change::Ban(Ban { cause, ttl_ms, .. }) => {
                let mode = if cause == BanCause::Manual {
                    ""
                } else {
                    " automatically"
                };
                format!("banned {key}{mode} for {}s", ttl_ms.div_ceil(SECOND))
            }
            Change::Unban => format!("unbanned {key}"),
            Change::Override(Override { limit, ttl_ms }) => {
                let seconds = ttl_ms.div_ceil(SECOND);
                format!("set the limit of {key} to {limit} for {seconds}s")
            }
            Change::EndOverride => format!("ended the override of {key}"),
        };
        requester.log_change(format_args!("{action}, {name}"));
    }
}
