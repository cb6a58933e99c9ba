//! Back-offs that a backend has requested, stored by the keys of one zone.

use std::io;
use std::rc::Rc;

use super::event_loop::EventLoop;
use super::key_id::KeyId;
use super::zone::Zone;
use crate::fleet::Topic;
use crate::limiter::backoff::BackoffTable;
use crate::limiter::{Millis, SECOND};
use crate::store::Shared;

impl Zone {
    /// Gives the zone a back-off table. `previous` is the same zone before a reload.
    pub fn enable_backoffs(&self, previous: Option<&Self>) -> io::Result<()> {
        if self.backoffs.get().is_none() {
            let table = match previous.and_then(|zone| zone.backoffs.get()) {
                Some(table) => Rc::clone(table),
                None => Rc::new(Shared::<BackoffTable>::new()?),
            };
            self.backoffs.get_or_init(|| table);
        }
        Ok(())
    }

    /// Whether any key has an active back-off.
    #[inline]
    pub fn has_backoffs(&self, now: Millis) -> bool {
        (self.backoffs.get()).is_some_and(|table| !table.is_empty(now))
    }

    pub fn get_backoff_end(&self, id: KeyId, now: Millis) -> Option<Millis> {
        self.backoffs.get()?.get_pause_end(id.to_fingerprint(), now)
    }

    /// Stops the fetches of `id` for `duration_ms`, on every node that shares the zone. Returns
    /// whether the key had no active back-off.
    pub fn start_backoff(&self, id: KeyId, duration_ms: Millis, events: &dyn EventLoop) -> bool {
        let (Some(table), now) = (self.backoffs.get(), events.now()) else {
            return false;
        };
        let (previous_end, end) = (self.get_backoff_end(id, now), now + duration_ms);
        // Concurrent fetches often get the same response, which is published once.
        let is_extension = previous_end.is_none_or(|previous_end| end > previous_end + SECOND / 2);
        table.pause(id.to_fingerprint(), end);
        if is_extension {
            self.publish(Topic::Backoff, id, events);
        }
        previous_end.is_none()
    }
}
