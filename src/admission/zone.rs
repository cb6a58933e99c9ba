//! A zone as one process uses it: its backend, its counters and its hooks.

use std::any::Any;
use std::cell::{Cell, OnceCell};
use std::iter::successors;
use std::marker::PhantomData;
use std::rc::Rc;

use super::backend::{
    Backend, LocalBilling, LocalSlots, LocalUsage, RedisSlots, RedisUsage, RedisZone,
};
use super::check_state::{CheckState, Source};
use super::event_loop::{EventLoop, Requester};
use super::fleet::Fleet;
use super::key_id::KeyId;
use super::stages::Stages;
use super::zone_table::ZoneTable;
use crate::config::{Tier, ZoneSpec};
use crate::fleet::ZoneId;
use crate::limiter::backoff::BackoffTable;
use crate::limiter::top::{Sample, Sampler};
use crate::limiter::{Bucket, Fingerprint, KeyName, Rule, Window};
use crate::metrics::{Counter, CounterRow, Counters};
use crate::store::{Shared, Storage};

/// An optional feature of a zone. The methods are in the order of a check's lifecycle.
pub trait Hook: Any {
    /// Returns the stages whose methods this hook implements. No other method is called.
    fn get_stages(&self) -> Stages;

    /// Changes `check.rule` before the backend decides.
    fn adjust_rule(&self, _: &mut CheckState) {}

    /// Returns a check to peek at after a refusal. If it is allowed, the refusal is provisional.
    fn get_refusal_probe(&self, _: &Zone, _: &CheckState) -> Option<CheckState> {
        None
    }

    /// `check` is admitted and charged.
    fn on_admission(&self, _: &'static Zone, _: &CheckState, _: &dyn Requester, _: &dyn EventLoop) {
    }

    /// The refusal of `check` is final. The hook may change its cause and its wait.
    fn on_refusal(&self, _: &Zone, _: &mut CheckState, _: &dyn Requester, _: &dyn EventLoop) {}

    /// `check.cost` is charged, and can no longer be settled or refunded.
    fn on_final_cost(&self, _: &'static Zone, _: &CheckState, _: &dyn EventLoop) {}

    /// The usage of the key of `check` is about to be reset.
    fn on_reset(&self, _: &'static Zone, _: &CheckState, _: &dyn EventLoop) {}
}

/// An append-only list, so that hooks can be added through a shared reference.
struct HookNode {
    stages: Stages,
    hook: Box<dyn Hook>,
    next: OnceCell<Box<HookNode>>,
}

/// The fields that every decision reads come first, so that they share cache lines.
#[repr(C)]
pub struct Zone {
    backend: Cell<&'static dyn Backend>,
    stages: Cell<Stages>,
    redis: OnceCell<RedisZone>,
    hooks: OnceCell<Box<HookNode>>,
    /// This process's counters, from its first decision on.
    counter_row: OnceCell<CounterRow<'static>>,
    /// For admissions, and for refusals.
    samplers: [Sampler; 2],
    /// The configured limit, with the default plan and no burst.
    pub rule: Rule,
    pub table: ZoneTable,
    pub spec: Rc<ZoneSpec>,
    pub counters: Rc<Counters>,
    pub(super) backoffs: OnceCell<Rc<Shared<BackoffTable>>>,
}

impl Zone {
    pub fn new(spec: Rc<ZoneSpec>, rule: Rule, storage: Storage, counters: Rc<Counters>) -> Self {
        Self {
            backend: Cell::new(match rule {
                Rule::Slots(_) => &LocalSlots,
                Rule::Window(_) => &LocalUsage(PhantomData::<Window>),
                Rule::Bucket(_) => &LocalUsage(PhantomData::<Bucket>),
                Rule::Calendar(_) => &LocalBilling,
            }),
            stages: Cell::new(match rule {
                Rule::Slots(_) => Stages::RELEASE,
                _ => Stages::NONE,
            }),
            redis: OnceCell::new(),
            hooks: OnceCell::new(),
            counter_row: OnceCell::new(),
            samplers: Default::default(),
            rule,
            table: ZoneTable::new(storage, &spec.name),
            spec,
            counters,
            backoffs: OnceCell::new(),
        }
    }

    pub fn name(&self) -> &str {
        &self.spec.name
    }

    /// Switches the backend to `fleet`, once per worker. `id` is the zone's index in the fleet.
    pub fn connect_fleet(&self, fleet: &'static Fleet, id: ZoneId) {
        let redis = *self.redis.get_or_init(|| RedisZone { fleet, id });
        self.add_stages(Stages::ROUND_TRIP | Stages::RELEASE);
        self.backend.set(match self.is_concurrency_limit() {
            true => Box::leak(Box::new(RedisSlots(redis))),
            false => Box::leak(Box::new(RedisUsage(redis))),
        });
    }

    #[inline]
    pub(super) fn backend(&self) -> &'static dyn Backend {
        self.backend.get()
    }

    #[inline]
    pub(super) fn redis(&self) -> Option<RedisZone> {
        self.redis.get().copied()
    }

    #[inline]
    pub fn is_concurrency_limit(&self) -> bool {
        matches!(self.rule, Rule::Slots(_))
    }

    /// Hashes `key` for the zone's table and for the API.
    #[inline(always)]
    pub fn identify_key(&self, key: &[u8]) -> (Fingerprint, KeyId) {
        let fingerprint = self.table.limiter().compute_fingerprint(key);
        (fingerprint, self.compute_id(key, fingerprint))
    }

    #[inline(always)]
    pub(super) fn compute_id(&self, key: &[u8], fingerprint: Fingerprint) -> KeyId {
        match self.redis() {
            _ if let Rule::Calendar(_) = self.rule => self.identify_row(key, fingerprint),
            Some(RedisZone { fleet, id }) => KeyId(fleet.member().digest(id, key, fingerprint)),
            None => fingerprint.into(),
        }
    }

    /// Appends `hook`. Returns false, and drops it, if the zone has a hook of the same type.
    pub fn add_hook<H: Hook>(&self, hook: H) -> bool {
        let (stages, hook, next) = (hook.get_stages(), Box::new(hook), OnceCell::new());
        self.add_stages(stages);
        let links = successors(Some(&self.hooks), |link| Some(&link.get()?.next));
        let node = Box::new(HookNode { stages, hook, next });
        self.find_hook::<H>().is_none() && links.last().is_some_and(|link| link.set(node).is_ok())
    }

    pub fn find_hook<H: Hook>(&self) -> Option<&H> {
        successors(self.hooks.get(), |node| node.next.get())
            .find_map(|node| (&*node.hook as &dyn Any).downcast_ref())
    }

    /// Yields the hooks that implement `stage`.
    #[inline(always)]
    pub(super) fn iter_hooks(&self, stage: Stages) -> impl Iterator<Item = &dyn Hook> {
        let mut link = &self.hooks;
        std::iter::from_fn(move || {
            loop {
                let node = link.get()?;
                link = &node.next;
                if node.stages.intersects(stage) {
                    return Some(&*node.hook);
                }
            }
        })
    }

    fn add_stages(&self, stages: Stages) {
        self.stages.update(|earlier| earlier | stages);
    }

    #[inline(always)]
    pub(super) fn stages(&self) -> Stages {
        self.stages.get()
    }

    /// Whether the zone needs any of `stages`.
    #[inline(always)]
    pub(super) fn needs(&self, stages: Stages) -> bool {
        self.stages().intersects(stages)
    }

    #[inline(always)]
    pub(super) fn increment_counter(
        &'static self,
        tier: Tier,
        counter: Counter,
        source: Source,
        events: &dyn EventLoop,
    ) {
        let row = self.get_counter_row(events);
        row.increment(tier, counter);
        if source == Source::Fallback {
            row.increment(tier, Counter::Fallback);
        }
    }

    #[inline(always)]
    pub(super) fn get_counter_row(&'static self, events: &dyn EventLoop) -> CounterRow<'static> {
        match self.counter_row.get() {
            Some(&row) => row,
            None => self.initialize_counter_row(events),
        }
    }

    #[cold]
    fn initialize_counter_row(&'static self, events: &dyn EventLoop) -> CounterRow<'static> {
        *(self.counter_row).get_or_init(|| self.counters.process_row(events.process().slot))
    }

    /// Counts a request whose key is empty, whether it is skipped or refused.
    pub fn count_empty_key(&'static self, events: &dyn EventLoop) {
        self.increment_counter(self.spec.tier, Counter::EmptyKey, Source::Local, events);
    }

    /// Adds a sample of decisions to the list of the heaviest admitted or refused keys.
    #[inline(always)]
    pub(super) fn track_top_key(
        &self,
        check: &CheckState,
        requester: &dyn Requester,
        events: &dyn EventLoop,
    ) {
        if let Some(sample) = self.samplers[usize::from(check.is_refused())].sample(events.now()) {
            self.add_top_sample(check, sample, requester, events);
        }
    }

    #[inline(never)]
    fn add_top_sample(
        &self,
        check: &CheckState,
        sample: Sample,
        requester: &dyn Requester,
        events: &dyn EventLoop,
    ) {
        if check.cause.is_invalid_key() {
            return;
        }
        let (storage, top) = (
            &self.table.storage,
            self.counters.top_keys(check.is_refused()),
        );
        top.add_sample(check.fingerprint, sample, events.now(), || {
            let name = KeyName::new(check.id.0, &requester.get_label(self.name()));
            let bans = storage.memory().bans();
            if bans.may_apply(storage.to_zone_time(events.now())) {
                bans.set_name(check.id.to_fingerprint(), &name);
            }
            name
        });
    }
}
