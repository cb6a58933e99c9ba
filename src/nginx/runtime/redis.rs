//! Drives each fleet and its link from nginx's event loop.

use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::{Duration, Instant};

use nginx_sys::{NGX_LOG_ALERT, NGX_LOG_ERR, ngx_event_t};

use super::worker::FLEET_TIMER;
use crate::admission::Fleet;
use crate::fleet::leases::SharedSlots;
use crate::fleet::{Event, Link, Member, Notice};
use crate::nginx::registry::{Redis, Registry};
use crate::nginx::sys::accessors::ol_add_read_event;
use crate::nginx::sys::log::{Log, catch_panic};
use crate::nginx::sys::process;
use crate::nginx::sys::status::OK;

thread_local! {
    static CONNECTIONS: Cell<&'static [Connection]> = const { Cell::new(&[]) };
}

struct Connection {
    redis: &'static Redis,
    fleet: &'static Fleet,
    link: RefCell<Option<Link>>,
}

/// After SIGTERM, the master kills a worker at about 1.5 s.
const FAST_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// Connects to each Redis that a zone uses, before the first request.
pub fn start(registry: &'static Registry) {
    let open = |redis| Connection::open(registry, redis);
    CONNECTIONS.set(Vec::from_iter(registry.iter_used_redis_servers().map(open)).leak());
    FLEET_TIMER.set_callback(process_events);
    FLEET_TIMER.post();
}

/// Sends what the worker has not reported, for as long as Redis replies.
pub fn stop() {
    // SAFETY: only this thread and its signal handler access the flag.
    let is_fast_shutdown = unsafe { nginx_sys::ngx_terminate } != 0;
    // A wait takes up to 100 ms.
    let max_silent_waits = if is_fast_shutdown { 3 } else { 20 };
    let start_time = Instant::now();
    let has_time = || !is_fast_shutdown || start_time.elapsed() < FAST_SHUTDOWN_TIMEOUT;
    for connection in CONNECTIONS.get() {
        connection.fleet.shut_down(process::now());
        let mut silent_wait_count = 0;
        while silent_wait_count < max_silent_waits && has_time() {
            silent_wait_count = match connection.complete_calls() {
                true => 0,
                false => silent_wait_count + 1,
            };
            if !connection.fleet.member().continue_shutdown(process::now()) {
                break;
            }
        }
    }
}

impl Connection {
    fn open(registry: &'static Registry, redis: &'static Rc<Redis>) -> Self {
        let iter_zones = || registry.iter_zones().filter(|zone| zone.uses_redis(redis));
        let iter_states =
            || iter_zones().filter_map(|zone| Some((zone.redis_state.as_ref()?, &zone.core)));
        let watch = |link: Link| {
            // SAFETY: the descriptor stays open until the worker exits.
            let code = unsafe { ol_add_read_event(link.poll_fd(), Some(on_wakeup)) };
            (code == OK).then_some(link)
        };
        // Without a link every call times out, and the fallback decides.
        let link = Link::start(redis.endpoint.clone(), redis.health.clone()).inspect_err(|error| {
            let name = &redis.spec.name;
            let message = format_args!("origin_limit_redis \"{name}\" cannot start: {error}");
            Log::from_cycle().write(NGX_LOG_ALERT, message);
        });
        let mut member = Member::new(
            iter_states()
                .map(|(state, zone)| state.to_shared_zone(zone))
                .chain(iter_states().flat_map(|(state, zone)| state.iter_retired_zones(zone)))
                .collect(),
            &redis.health,
            &redis.membership,
            &redis.spec.prefix,
            redis.spec.timeout_ms,
        );
        member.start_policy(
            iter_states()
                .map(|(_, zone)| zone.to_policy_zone())
                .collect(),
        );
        let worker_id = RandomState::new().hash_one((
            redis.membership.id(),
            std::process::id(),
            process::now(),
        ));
        let slots = SharedSlots::new(
            iter_states()
                .map(|(state, _)| state.to_slot_zone())
                .collect(),
            &redis.health,
            &redis.membership,
            worker_id,
            redis.spec.timeout_ms,
        );
        let fleet = &*Box::leak(Box::new(Fleet::new(member, slots)));
        for (id, (_, zone)) in iter_states().enumerate() {
            zone.connect_fleet(fleet, id);
        }
        Self {
            redis,
            fleet,
            link: RefCell::new(link.ok().and_then(watch)),
        }
    }

    fn process_events(&self) {
        let now = process::now();
        (self.fleet.member().client()).set_wall_time(process::clocks().wall, now);
        // Read replies before expiring deadlines, so that a stalled worker reports no false
        // timeout.
        if self.fleet.next_deadline() <= now {
            self.poll_link();
        }
        if let Some(link) = &mut *self.link.borrow_mut() {
            while let Some(event) = link.next_event() {
                self.fleet.handle_event(event, now);
            }
            if let Some(reason) = link.take_shard_warning() {
                self.log(&format!(
                    "has a shard that fails, the fallback decides its keys: {reason}"
                ));
            }
        }
        self.fleet.poll_state_machines(now);
        self.send_calls();
        let next_notice = || self.fleet.member().client().pop_notice();
        while let Some(notice) = next_notice() {
            self.log(&match notice {
                Notice::OutageBegan { reason } => {
                    format!("is unavailable, the fallback decides: {reason}")
                }
                // Logged at the error level, like the start of the outage.
                Notice::OutageEnded => "is back, counting resumes".to_owned(),
                Notice::PolicyWriteFailed { reason } => format_policy_error(&reason),
                Notice::PolicyEntriesDropped { dropped_count } => format!(
                    "has {dropped_count} bans or overrides that do not fit their zone: raise its size"
                ),
            });
        }
        while let Some(waker) = self.fleet.pop_waker() {
            waker.wake();
        }
    }

    fn send_calls(&self) {
        let calls = std::iter::from_fn(|| self.fleet.pop_call());
        let Some(link) = &mut *self.link.borrow_mut() else {
            return calls.for_each(drop);
        };
        link.send_calls(calls);
        // A call to a server that is down fails synchronously.
        if link.has_events() {
            FLEET_TIMER.post();
        }
    }

    /// Sends the queued calls, and blocks for their replies. Returns false unless Redis has replied.
    fn complete_calls(&self) -> bool {
        self.send_calls();
        let mut has_reply = false;
        if let Some(link) = &mut *self.link.borrow_mut() {
            link.drain_calls();
            while let Some(event) = link.next_event() {
                has_reply |= matches!(event, Event::Reply { .. });
                self.fleet.handle_event(event, process::now());
            }
        }
        has_reply
    }

    fn poll_link(&self) {
        self.link.borrow_mut().iter_mut().for_each(Link::poll);
    }

    fn log(&self, message: &str) {
        let name = &self.redis.spec.name;
        Log::from_cycle().write(
            NGX_LOG_ERR,
            format_args!("origin_limit_redis \"{name}\" {message}"),
        );
    }
}

fn format_policy_error(reason: &str) -> String {
    // The wording of Redis 6.2, of 7.0, and of later releases.
    let acl_errors = ["executing the script can't", "NOPERM", "ACL failure"];
    match acl_errors.iter().any(|text| reason.contains(text)) {
        true => "does not let its user share bans, overrides and back-offs: allow +zadd +zrem \
            +zcard +zrangebylex +pexpire"
            .to_owned(),
        false => format!(
            "cannot store bans, overrides and back-offs now, they are sent again every second: {}",
            reason.replace(char::is_control, " ")
        ),
    }
}

fn process_events() {
    CONNECTIONS
        .get()
        .iter()
        .for_each(Connection::process_events);
    let fleets = || CONNECTIONS.get().iter().map(|connection| connection.fleet);
    // Only waiting requests delay a worker's graceful shutdown.
    FLEET_TIMER.set_blocks_exit(fleets().any(Fleet::has_waiting_requests));
    FLEET_TIMER.set_deadline(fleets().map(Fleet::next_deadline).min());
}

unsafe extern "C" fn on_wakeup(_: *mut ngx_event_t) {
    catch_panic((), || {
        CONNECTIONS.get().iter().for_each(Connection::poll_link);
        process_events();
    });
}
