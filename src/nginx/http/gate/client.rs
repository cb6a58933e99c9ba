//! Implements the gate's [`Client`] interface for an nginx request.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::fmt::Arguments;
use std::mem::ManuallyDrop;
use std::task::Waker;

use crate::admission::gate::{Client, ExpiredCopy, Fetch, FetchEvent, Step, Waiters};
use crate::admission::{Check, EventLoop, PendingRetention, Requester};
use crate::config::{parse_priority, parse_weight};
use crate::limiter::queue::{Priority, Service, Weight};
use crate::limiter::{Millis, SECOND};
use crate::nginx::conf::limit::Limit;
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::conf::upstream::Upstream;
use crate::nginx::http::state::Context;
use crate::nginx::http::{keys, limits, log, meter};
use crate::nginx::runtime::Worker;
use crate::nginx::sys::accessors::{ol_get_stale_seconds, ol_has_response_begun, ol_is_background};
use crate::nginx::sys::parking::ParkedRequest;
use crate::nginx::sys::request::Request;
use crate::nginx::sys::value::run_with_variable_default;
use crate::nginx::sys::waker::{Wake, create_waker};

/// Boxed, because storing a `Fetch` inline would often allocate another block in the request's
/// pool.
type BoxedFetch = Box<RefCell<Fetch>>;

thread_local! {
    /// A free list, so that allocation happens only when the count of open fetches reaches a new
    /// peak.
    static FETCH_FREE_LIST: RefCell<Vec<BoxedFetch>> = const { RefCell::new(Vec::new()) };
}

/// Stored in the request's pool at a fixed address.
pub struct GateClient {
    pub request: Request,
    pub upstream: &'static Upstream,
    pub parked: Cell<Option<ParkedRequest>>,
    fetch: ManuallyDrop<BoxedFetch>,
}

impl GateClient {
    pub fn new(request: Request, upstream: &'static Upstream) -> Self {
        let unused_fetch = FETCH_FREE_LIST.with_borrow_mut(Vec::pop);
        let mut fetch = unused_fetch.unwrap_or_else(|| Box::new(Fetch::new(&upstream.gate).into()));
        fetch.get_mut().reset(&upstream.gate);
        Self {
            request,
            upstream,
            parked: Cell::new(None),
            fetch: ManuallyDrop::new(fetch),
        }
    }

    pub fn begin_fetch(&self) -> Step {
        self.fetch.borrow_mut().begin(self)
    }

    pub fn advance_fetch(&self) -> Step {
        self.fetch.borrow_mut().advance(self)
    }

    pub fn report_start(&self) {
        self.fetch.borrow().report_start();
    }

    pub fn try_grant_free_retry(&self) -> bool {
        self.fetch.borrow_mut().try_grant_free_retry()
    }

    pub fn is_interrupted(&self) -> bool {
        self.fetch.borrow().is_interrupted()
    }

    pub fn end_fetch(&self, was_sent: bool) {
        self.fetch.borrow_mut().end(was_sent, self);
    }

    /// For a fetch that ends while parked. A subrequest, such as a later slice, refunds nothing.
    pub fn schedule_origin_refund(&self) {
        if let Some(context) = Context::find(&self.request).filter(|_| self.request.is_main()) {
            context.state.borrow_mut().schedule_origin_refund();
        }
    }

    /// Starts a back-off of `requested_ms`, capped at the configured maximum.
    pub fn start_backoff(&self, requested_ms: Millis) {
        let Some((limit, max_ms)) = &self.upstream.backoff else {
            return;
        };
        let (duration_ms, mut checks) = (requested_ms.min(*max_ms), Vec::new());
        self.build_checks(std::slice::from_ref(limit), &mut checks);
        // An ambiguous key may belong to another client.
        for check in checks.iter().filter(|check| !check.is_refused()) {
            if check.is_dry_run() || check.zone.start_backoff(check.id, duration_ms, &Worker) {
                log::log_backoff(self.request, check, duration_ms, self.upstream.settings);
            }
        }
    }

    fn build_checks(&self, limits: &[Limit], checks: &mut Vec<Check>) {
        if !self.upstream.settings.is_bypassed(self.request) {
            let build_check = |limit| limits::build_check(limit, &self.request);
            self.with_proxy_host(|| checks.extend(limits.iter().filter_map(build_check)));
        }
    }

    /// Only `proxy_pass` sets `$proxy_host`, and an empty key would skip the gate's limits.
    fn with_proxy_host<T>(&self, evaluate: impl FnOnce() -> T) -> T {
        match MainConf::current().and_then(|main_conf| main_conf.proxy_host_index.get()) {
            Some(index) => run_with_variable_default(
                &self.request,
                index,
                self.upstream.name.as_bytes(),
                evaluate,
            ),
            None => evaluate(),
        }
    }
}

impl Requester for GateClient {
    fn get_label(&self, zone_name: &str) -> Cow<'_, [u8]> {
        self.with_proxy_host(|| self.request.get_label(zone_name))
    }

    fn await_response(&self, retention: PendingRetention, events: &dyn EventLoop) {
        self.request.await_response(retention, events);
    }

    fn log_change(&self, message: Arguments) {
        self.request.log_change(message);
    }
}

impl Drop for GateClient {
    fn drop(&mut self) {
        self.end_fetch(true);
        // SAFETY: `self` is not used again.
        let fetch = unsafe { ManuallyDrop::take(&mut self.fetch) };
        FETCH_FREE_LIST.with_borrow_mut(|free_list| free_list.push(fetch));
    }
}

impl Client for GateClient {
    fn events(&self) -> &impl EventLoop {
        &Worker
    }

    fn waiters(&self) -> Option<&Waiters> {
        Worker.waiters()
    }

    fn append_checks(&self, is_retry: bool, checks: &mut Vec<Check>) {
        let limits = match is_retry {
            true => &self.upstream.retry_limits,
            false => &self.upstream.limits,
        };
        self.build_checks(limits, checks);
        if is_retry {
            meter::refund_earlier_tries(&self.request, checks);
        }
        // A request that holds a slot from its location would deadlock waiting for a second one.
        if let Some(context) = Context::find(&self.request).filter(|_| self.request.is_main()) {
            checks.retain(|check| !context.state.borrow().holds_slot(check));
        }
    }

    #[inline]
    fn has_backoffs(&self, now: Millis) -> bool {
        (self.upstream.limits.iter()).any(|limit| limit.zone.core.has_backoffs(now))
    }

    fn build_all_checks(&self) -> Vec<Check> {
        let mut checks = Vec::new();
        self.build_checks(&self.upstream.limits, &mut checks);
        checks
    }

    fn get_priority(&self) -> Priority {
        let priority = self.upstream.priority.as_ref();
        priority.map_or_else(Priority::default, |value| {
            parse_priority(value.evaluate(&self.request))
        })
    }

    fn get_tenant(&self) -> Option<u64> {
        let (tenant_key, request) = (self.upstream.fair_key.as_ref()?, &self.request);
        let key = keys::evaluate_zone_key(tenant_key, request);
        // Ambiguous keys share one tenant, so that repeating a header cannot create more tenants.
        let key = if keys::is_ambiguous(tenant_key, request) {
            &[]
        } else {
            key
        };
        let first_zone = &self.upstream.limits.first()?.zone.core;
        Some(first_zone.table.limiter().compute_fingerprint(key).bits())
    }

    fn get_weight(&self) -> Weight {
        parse_weight((self.upstream.weight).map_or(&[], |value| value.evaluate(&self.request)))
    }

    fn is_hedged(&self) -> bool {
        (self.upstream.hedge_condition).is_some_and(|condition| condition.is_truthy(self.request))
    }

    fn is_background(&self) -> bool {
        // SAFETY: the request is live.
        unsafe { ol_is_background(self.request.as_ptr()) }
    }

    fn is_continuation(&self) -> bool {
        // SAFETY: the request is live.
        unsafe { ol_has_response_begun(self.request.as_ptr()) }
    }

    fn find_expired_copy(&self) -> Option<ExpiredCopy> {
        let mut is_served_on_error = false;
        // SAFETY: the request is live, and has an upstream.
        let stale_seconds =
            unsafe { ol_get_stale_seconds(self.request.as_ptr(), &mut is_served_on_error) };
        Some(ExpiredCopy {
            expired_for_ms: Millis::try_from(stale_seconds).ok()? * SECOND,
            is_served_on_error,
        })
    }

    fn create_waker(&self) -> Waker {
        // SAFETY: the fetch is ended before `self` is freed, and then calls no waker.
        unsafe { create_waker::<ResumeWaker>(self) }
    }

    fn create_turn_waker(&self) -> Waker {
        // SAFETY: the fetch is ended before `self` is freed, and then calls no waker.
        unsafe { create_waker::<QueueHeadWaker>(self) }
    }

    fn store_reservation(&self, mut check: Check, service: Option<Service<'static>>) {
        let subrequest_id = self.request.subrequest_id();
        // There is no context while nginx frees the request, and nothing is settled then.
        match Context::find_or_create(&self.request) {
            Some(context) => (context.state.borrow_mut()).add_fetch_reservation(
                subrequest_id,
                check,
                service,
                &Worker,
            ),
            None => check.finish(&Worker),
        }
    }

    fn handle_event(&self, event: FetchEvent) {
        let (request, settings) = (self.request, self.upstream.settings);
        let (outcome, queued_ms) = match event {
            FetchEvent::Queued(zone) => return log::log_queueing(request, zone, settings),
            FetchEvent::Decided { outcome, queued_ms } => (outcome, queued_ms),
        };
        log::log_outcome(request, &outcome, settings);
        // The variables and headers describe only the main request's fetch.
        if request.is_main()
            && let Some(context) = Context::find_or_create(&request)
        {
            context
                .state
                .borrow_mut()
                .add_fetch_outcome(outcome, queued_ms);
        }
    }
}

struct ResumeWaker;

impl Wake for ResumeWaker {
    type Target = GateClient;

    unsafe fn wake(client: *mut GateClient) {
        // SAFETY: `client` is live whenever its waker is called.
        let parked = unsafe { (*client).parked.get() };
        parked.into_iter().for_each(ParkedRequest::wake);
    }
}

struct QueueHeadWaker;

impl Wake for QueueHeadWaker {
    type Target = GateClient;

    unsafe fn wake(client: *mut GateClient) {
        // SAFETY: `client` is live whenever its waker is called.
        let client = unsafe { &*client };
        client.fetch.borrow_mut().take_turn(client);
    }
}
