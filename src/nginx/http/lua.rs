//! The C interface that `lua/resty/origin_limit.lua` calls. Its FFI declarations must match these.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::task::Poll;

use nginx_sys::{NGX_PROCESS_MASTER, ngx_http_request_t};

use super::requester::LuaRequester;
use super::{keys, limits};
use crate::admission::{Check, Operation};
use crate::limiter::{Millis, Permits, Rule, SECOND};
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::runtime::{self, OwnedAdmission, Worker};
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::process;
use crate::nginx::sys::request::Request;
use crate::nginx::sys::timer::Timer;
use crate::nginx::sys::waker::{Wake, create_waker};

const UNKNOWN_ZONE: c_int = -1;
const BANDWIDTH_ZONE: c_int = -3;
const NOT_IN_A_WORKER: c_int = -2;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
#[expect(dead_code, reason = "Lua constructs the variants")]
enum CallKind {
    #[default]
    Incoming,
    Peek,
    Reset,
    Charge,
}

#[repr(C)]
struct CallArguments {
    verb: CallKind,
    zone: c_int,
    burst: u32,
    cost: f64,
    /// Null outside an HTTP request.
    request: *mut ngx_http_request_t,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
enum CallStatus {
    #[default]
    Failed,
    Skipped,
    Allowed,
    Refused,
    Waiting,
}

/// `reset` and `delay` are in seconds. A negative `reset` means that no retry can succeed.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct CallResult {
    state: CallStatus,
    source: c_int,
    limit: f64,
    remaining: f64,
    reset: f64,
    delay: f64,
}

impl CallResult {
    fn from_status(state: CallStatus) -> Self {
        Self {
            state,
            ..Self::default()
        }
    }

    #[inline]
    fn from_check(check: &Check) -> Self {
        let decision = &check.decision;
        let reset = decision.reset_ms.div_ceil(SECOND) as f64;
        let (state, reset, delay) = match check.cause {
            _ if decision.allowed && check.rule.is_unlimited() => {
                return Self::from_status(CallStatus::Skipped);
            }
            _ if decision.allowed => (CallStatus::Allowed, reset, decision.wait_ms as f64 / 1000.0),
            cause if cause.is_temporary() => (CallStatus::Refused, reset.max(1.0), 0.0),
            _ => (CallStatus::Refused, -1.0, 0.0),
        };
        Self {
            state,
            source: check.source as c_int,
            limit: decision.limit as f64,
            remaining: check.get_remaining() as f64,
            reset,
            delay,
        }
    }
}

/// The state of one call from Lua. The FFI declaration exposes only the first three fields.
#[derive(Default)]
#[repr(C)]
struct LuaCall {
    result: CallResult,
    /// Lua sets `post` and `semaphore` while the call is pending.
    post: Option<unsafe extern "C" fn(*mut c_void, c_int) -> c_int>,
    semaphore: *mut c_void,
    verb: CallKind,
    admission: OwnedAdmission,
    /// A copy of the key, stored while the call is pending.
    key: Vec<u8>,
}

/// The allocation that is reused by every call that completes synchronously.
static REUSABLE_CALL: AtomicPtr<LuaCall> = AtomicPtr::new(null_mut());

/// The interval between scans for calls whose Lua thread was killed. Lua's garbage collector may
/// free them much later.
const CLEANUP_INTERVAL_MS: Millis = 20;

static MARK_TIMER: Timer = Timer::new();
static CLEANUP_TIMER: Timer = Timer::new();

thread_local! {
    /// The calls whose semaphore was posted, and that are neither resumed nor freed. The value is
    /// `true` if the semaphore was posted before [`CLEANUP_TIMER`].
    static POSTED_CALLS: RefCell<HashMap<*mut LuaCall, bool>> = RefCell::default();
}

/// Returns the index of the zone `name` times 8, plus 4 for `period=`, 2 for `concurrency=` and 1 for `redis=`. On
/// failure, returns [`UNKNOWN_ZONE`], [`BANDWIDTH_ZONE`] or [`NOT_IN_A_WORKER`].
#[unsafe(no_mangle)]
unsafe extern "C" fn origin_limit_find(name: *const u8, name_length: usize) -> c_int {
    // SAFETY: Lua passes a string and its length.
    let name = unsafe { std::slice::from_raw_parts(name, name_length) };
    // While a reload runs `init_by_lua`, the master still has the old zones.
    let Some(main_conf) = MainConf::current().filter(|_| !process::has_role(NGX_PROCESS_MASTER))
    else {
        return NOT_IN_A_WORKER;
    };
    catch_panic((), runtime::start_worker);
    let mut zones = (0..).zip(main_conf.zones.as_slice());
    let matching_zone = zones.find(|(_, zone)| zone.name().as_bytes() == name);
    matching_zone.map_or(UNKNOWN_ZONE, |(zone_index, zone)| {
        if zone.resolved.bandwidth.is_some() {
            return BANDWIDTH_ZONE;
        }
        zone_index * 8
            + c_int::from(matches!(zone.core.rule, crate::limiter::Rule::Calendar(_))) * 4
            + c_int::from(zone.core.is_concurrency_limit()) * 2
            + c_int::from(zone.redis_state.is_some())
    })
}

/// Starts a call. Lua owns a pending call until it passes it to [`origin_limit_free`]. A completed
/// call is valid until the next invocation. `plan` may be null.
#[unsafe(no_mangle)]
unsafe extern "C" fn origin_limit_call(
    arguments: &CallArguments,
    key: *const u8,
    key_length: usize,
    plan: *const u8,
    plan_length: usize,
) -> *mut LuaCall {
    if REUSABLE_CALL.load(Relaxed).is_null() {
        REUSABLE_CALL.store(Box::into_raw(Box::default()), Relaxed);
    }
    let call = REUSABLE_CALL.load(Relaxed);
    // SAFETY: Lua passes strings with their lengths, and a live request or null. The reusable call
    // is borrowed only after the variables, which may run Lua, have been evaluated.
    unsafe {
        let key = std::slice::from_raw_parts(key, key_length);
        let plan = (!plan.is_null()).then(|| std::slice::from_raw_parts(plan, plan_length));
        let request = wrap_nullable_request(arguments.request);
        (*call).result = catch_panic(CallResult::default(), || {
            let Some(check) = build_check(arguments, request.as_ref(), key, plan) else {
                return CallResult::from_status(CallStatus::Skipped);
            };
            let operation = match arguments.verb {
                CallKind::Incoming => Operation::Take,
                CallKind::Peek => Operation::Peek,
                CallKind::Reset => Operation::Reset,
                CallKind::Charge => {
                    check.force_charge(&Worker);
                    return CallResult::from_status(CallStatus::Skipped);
                }
            };
            (*call).verb = arguments.verb;
            (*call).admission.start(operation, [check], &Worker);
            let result = poll_call(call, request, key);
            if result.state == CallStatus::Waiting {
                (*call).key = key.to_vec();
            }
            result
        });
        if (*call).result.state == CallStatus::Waiting {
            REUSABLE_CALL.store(null_mut(), Relaxed);
        }
    }
    call
}

/// Resumes a pending `call` whose semaphore was posted. Its charge is committed only here.
#[unsafe(no_mangle)]
unsafe extern "C" fn origin_limit_resume(call: *mut LuaCall, request: *mut ngx_http_request_t) {
    if POSTED_CALLS
        .with_borrow_mut(|posted_calls| posted_calls.remove(&call))
        .is_none()
    {
        return;
    }
    // SAFETY: Lua owns `call`, and `request` is live or null.
    unsafe {
        let key = std::mem::take(&mut (*call).key);
        (*call).result = catch_panic(CallResult::default(), || {
            poll_call(call, wrap_nullable_request(request), &key)
        });
        (*call).key = key;
    }
}

/// Frees `call`, and refunds its charge if it was never resumed.
#[unsafe(no_mangle)]
unsafe extern "C" fn origin_limit_free(call: *mut LuaCall) {
    POSTED_CALLS.with_borrow_mut(|posted_calls| posted_calls.remove(&call));
    // SAFETY: Lua passes each call that was pending exactly once.
    catch_panic((), || drop(unsafe { Box::from_raw(call) }));
}

pub(super) unsafe fn wrap_nullable_request(
    raw_request: *mut ngx_http_request_t,
) -> Option<Request> {
    // SAFETY: the caller guarantees that `raw_request` is live or null.
    (!raw_request.is_null()).then(|| unsafe { Request::from_raw(raw_request) })
}

/// Returns `None` if the zone does not apply to `key`.
#[inline(always)]
fn build_check(
    arguments: &CallArguments,
    request: Option<&Request>,
    key: &[u8],
    plan: Option<&[u8]>,
) -> Option<Check> {
    let zone = &MainConf::current()?.zones.as_slice()[arguments.zone as usize];
    let is_reset = arguments.verb == CallKind::Reset;
    let request = request.filter(|request| request.has_variables());
    let key = request.map_or(key, |request| {
        keys::normalize_lua_key(&zone.key, key, false, request)
    });
    if key.is_empty() && arguments.verb == CallKind::Incoming {
        keys::count_empty_key(zone, request);
    }
    // `Reset` and `Charge` return no decision, so an empty key cannot refuse them.
    if key.is_empty() && matches!(arguments.verb, CallKind::Reset | CallKind::Charge) {
        return None;
    }
    let is_ambiguous =
        !is_reset && request.is_some_and(|request| keys::is_ambiguous(&zone.key, request));

    let rule = match zone.core.rule {
        Rule::Bucket(bucket) => Rule::Bucket(bucket.with_burst(arguments.burst, Some(0))),
        rule @ (Rule::Window(_) | Rule::Slots(_) | Rule::Calendar(_)) => rule,
    };
    let rule = match (
        request.filter(|_| !is_reset && zone.plan.or(zone.anchor).or(zone.overage).is_some()),
        plan,
    ) {
        (Some(request), _) => limits::evaluate_rule(zone, &rule, None, plan, request),
        (None, Some(plan)) => limits::apply_plan(zone, &rule, plan),
        (None, None) => Some(rule),
    };
    let mut check = limits::build_key_check(zone, key, rule, is_ambiguous, request)?;
    check.cost = arguments.cost.ceil() as Permits;
    Some(check)
}

/// # Safety
///
/// `call` has an open transaction, and no other reference to it exists.
#[inline(always)]
unsafe fn poll_call(call: *mut LuaCall, request: Option<Request>, key: &[u8]) -> CallResult {
    // SAFETY: guaranteed by the caller. The admission is finished when `call` is freed.
    let (waker, call) = unsafe { (create_waker::<SemaphoreWaker>(call), &mut *call) };
    let Poll::Ready(()) = call.admission.poll(&waker, &Worker) else {
        return CallResult::from_status(CallStatus::Waiting);
    };
    if call.verb == CallKind::Incoming {
        call.admission
            .count(false, &LuaRequester { key, request }, &Worker);
    }
    let check = &call.admission.last_transaction()[0];
    let result = CallResult::from_check(check);
    match request.filter(|_| check.is_charged() && check.zone.is_concurrency_limit()) {
        // The request's pool owns the admission, and releases its slots when it is destroyed.
        Some(request) => _ = request.store_in_pool(std::mem::take(&mut call.admission)),
        None => call.admission.finish(&Worker),
    }
    result
}

struct SemaphoreWaker;

impl Wake for SemaphoreWaker {
    type Target = LuaCall;

    unsafe fn wake(call: *mut LuaCall) {
        POSTED_CALLS.with_borrow_mut(|posted_calls| posted_calls.insert(call, false));
        // SAFETY: `call` is not yet freed, and Lua references the semaphore until it is.
        unsafe { (*call).post.map(|post| post((*call).semaphore, 1)) };
        MARK_TIMER.set_callback(mark_posted_calls);
        MARK_TIMER.set_deadline_if_unset(process::now() + CLEANUP_INTERVAL_MS);
    }
}

/// Marks every posted call and posts [`CLEANUP_TIMER`]. Posted events run in order, so each marked
/// call whose thread is alive resumes before [`refund_abandoned_calls`] runs.
fn mark_posted_calls() {
    POSTED_CALLS.with_borrow_mut(|posted_calls| {
        posted_calls
            .values_mut()
            .for_each(|is_marked| *is_marked = true)
    });
    CLEANUP_TIMER.set_callback(refund_abandoned_calls);
    CLEANUP_TIMER.post();
}

fn refund_abandoned_calls() {
    let mut posted_calls = POSTED_CALLS.take();
    for (call, _) in posted_calls.extract_if(|_, is_marked| *is_marked) {
        // SAFETY: a call is removed from `POSTED_CALLS` before it is freed, and no Lua code is
        // running.
        let call = unsafe { &mut *call };
        call.admission.finish(&Worker);
        call.result = CallResult::from_status(CallStatus::Failed);
    }
    POSTED_CALLS.set(posted_calls);
}
