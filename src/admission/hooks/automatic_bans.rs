//! `ban=`: bans a key that its zone refuses.

use crate::admission::bans::{Change, refuse_as_banned};
use crate::admission::cause::Cause;
use crate::admission::check_state::CheckState;
use crate::admission::event_loop::{EventLoop, Requester};
use crate::admission::stages::Stages;
use crate::admission::zone::{Hook, Zone};
use crate::fleet::Topic;
use crate::limiter::KeyName;
use crate::limiter::bans::BanPolicy;

pub struct AutomaticBans(pub BanPolicy);

impl Hook for AutomaticBans {
    fn get_stages(&self) -> Stages {
        Stages::REFUSAL
    }

    fn on_refusal(
        &self,
        zone: &Zone,
        check: &mut CheckState,
        requester: &dyn Requester,
        events: &dyn EventLoop,
    ) {
        if check.cause != Cause::OverLimit || check.is_provisional {
            return;
        }
        let name = KeyName::new(check.id.0, &requester.get_label(zone.name()));
        let (key, context) = (check.id.to_fingerprint(), zone.create_write_context(events));
        let wait_ms = check.decision.wait_ms;
        if let Some(ban) = zone
            .bans()
            .ban_after_refusal(key, self.0, wait_ms, &name, context)
        {
            zone.counters.add_automatic_ban();
            zone.publish(Topic::Ban, check.id, events);
            zone.log_change(Change::Ban(ban), &name, requester);
        }
        // Another worker may have created the ban first.
        if let Some(ban) = zone.bans().get_ban(key, context.now) {
            refuse_as_banned(check, ban.ttl_ms.max(wait_ms), events);
        }
    }
}
