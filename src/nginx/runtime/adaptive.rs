//! Runs the controller of each adaptive zone.

use std::cell::RefCell;

use nginx_sys::{NGX_LOG_NOTICE, NGX_LOG_WARN};

use super::probe::Probe;
use crate::admission::AdaptiveLimit;
use crate::config::LoadSource;
use crate::limiter::adaptive::ConfiguredLimit;
use crate::limiter::{DAY, Millis, Rule, SECOND};
use crate::nginx::registry::{Registry, Zone};
use crate::nginx::sys::log::{Log, catch_panic};
use crate::nginx::sys::process;
use crate::nginx::sys::timer::Timer;

static TIMER: Timer = Timer::new();

thread_local! {
    static CONTROLLERS: RefCell<Vec<ControllerTask>> = const { RefCell::new(Vec::new()) };
}

struct ControllerTask {
    limit: &'static AdaptiveLimit,
    configured_limit: ConfiguredLimit,
    probe: Option<Probe>,
}

impl ControllerTask {
    fn new(zone: &'static Zone) -> Option<Self> {
        let limit = zone.core.find_hook::<AdaptiveLimit>()?;
        limit.controller().reschedule_step(process::now());
        let probe = match &limit.spec.load {
            Some(LoadSource::Probe(url, format)) => Some(Probe::new(url.clone(), *format)),
            Some(LoadSource::Header(_)) | None => None,
        };
        let configured_limit = get_configured_limit(zone);
        Some(Self {
            limit,
            configured_limit,
            probe,
        })
    }

    /// Runs the controller's step if it is due. The worker that runs the step also polls the probe.
    fn run_step(&self) {
        if let Some(result) = self.probe.as_ref().and_then(Probe::take_result) {
            self.record_probe_result(result);
        }
        let step = self.limit.controller().run_step_if_due(
            self.configured_limit,
            self.probe.is_some(),
            process::now(),
        );
        if let Some(probe) = step.and(self.probe.as_ref()) {
            let limit = self.limit.clone();
            if let Err(error) = probe.start_poll(move |load| limit.controller().record_load(load)) {
                self.record_probe_result(Err(error.to_string()));
            }
        }
    }

    fn record_probe_result(&self, result: Result<(), String>) {
        if self.limit.controller().record_probe_result(result.is_err()) {
            let (level, status_text) = match result {
                Ok(()) => (NGX_LOG_NOTICE, "answers again".to_owned()),
                Err(error) => (
                    NGX_LOG_WARN,
                    format!("failed, so the limit will not rise: {error}"),
                ),
            };
            let zone = &self.limit.spec.zone;
            Log::from_cycle().write(
                level,
                format_args!("origin_limit probe of zone \"{zone}\" {status_text}"),
            );
        }
    }
}

/// Returns the zone's configured limit, against which the controller compares observed traffic.
fn get_configured_limit(zone: &Zone) -> ConfiguredLimit {
    // The controller observes only the fetches of one upstream on this node.
    let observes_all_traffic = zone.redis_state.is_none()
        && zone.core.spec.plan_variable().is_none()
        && zone.applied_rules.borrow().len() == 1;
    let create_rate_limit = |permits: u64, period: Millis| ConfiguredLimit::Rate {
        per_second: observes_all_traffic.then(|| permits as f64 * SECOND as f64 / period as f64),
    };
    match zone.core.rule {
        Rule::Window(window) => create_rate_limit(window.limit().into(), window.length()),
        Rule::Calendar(calendar) => {
            create_rate_limit(calendar.limit(), calendar.unit().max_length())
        }
        Rule::Bucket(bucket) => create_rate_limit(bucket.daily_rate(), DAY),
        Rule::Slots(slots) => ConfiguredLimit::Concurrency {
            slots: slots.limit().into(),
        },
    }
}

/// Schedules the due controller steps to run after the current event.
pub fn step_adaptive_limits() {
    TIMER.post();
}

pub fn start_controllers(registry: &'static Registry) {
    CONTROLLERS.set(
        registry
            .iter_zones()
            .filter_map(ControllerTask::new)
            .collect(),
    );
    TIMER.set_callback(on_timer);
    schedule_next_step();
}

/// Joins the probe threads, because nginx may unload the module's code.
pub fn stop_controllers() {
    CONTROLLERS.take();
}

fn schedule_next_step() {
    let get_deadline = |task: &ControllerTask| task.limit.controller().next_step_time();
    TIMER.set_deadline(CONTROLLERS.with_borrow(|tasks| tasks.iter().map(get_deadline).min()));
}

fn on_timer() {
    // After a reload, only the new workers adjust the limits, using the new configuration.
    if !process::is_exiting() {
        catch_panic((), || {
            CONTROLLERS.with_borrow(|tasks| tasks.iter().for_each(ControllerTask::run_step))
        });
        schedule_next_step();
    }
}
