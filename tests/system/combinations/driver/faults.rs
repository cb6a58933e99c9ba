//! Reloads, restarts and kills nginx, breaks Redis, and advances the clock.

use std::collections::HashSet;
use std::time::Duration;

use testbed::process::{Signal, is_running, send_signal};
use testbed::{Request, wait_until};

use super::comparison::{Mismatch, compare_values};
use super::{Driver, format_blocks, wait_for_match};
use crate::combinations::scenario::*;

impl Driver {
    /// Does nothing if `step` is not a fault. The model has already applied it.
    pub(super) fn inject_fault(&mut self, step: &Step) -> Result<(), Mismatch> {
        match (step, &self.redis) {
            (Step::Reload(_), _) => {
                let (http, stream) = format_blocks(&self.model.configuration, self.planted_fault);
                self.nginx
                    .set_http(http)
                    .set("STREAM", stream.unwrap_or_default())
                    .reload();
            }
            (Step::Restart(shutdown), _) => self.restart_nginx(*shutdown),
            (Step::KillWorkers, _) => {
                let workers = self.nginx.worker_pids();
                // A running worker could admit a waiter when the slots of a killed one expire.
                workers
                    .iter()
                    .for_each(|&worker| send_signal(worker, Signal::SIGSTOP));
                workers
                    .iter()
                    .for_each(|&worker| self.nginx.kill_worker(worker));
            }
            (Step::StartOutage(Outage::Partition), Some((proxy, _))) => proxy.start_partition(),
            // The prefix of the names of the scenario's keys.
            (Step::StartOutage(Outage::LostReplies), Some((proxy, _))) => {
                proxy.drop_all_replies_to(Some(":v1:z"))
            }
            (Step::EndOutage, Some((proxy, _))) => {
                proxy.drop_all_replies_to(None);
                proxy.end_partition();
            }
            (Step::FlushRedis, Some((_, redis))) => redis.run_command("FLUSHALL"),
            (Step::AdvanceClock { seconds }, _) => {
                self.clock
                    .as_ref()
                    .unwrap()
                    .advance(Duration::from_secs(*seconds));
            }
            _ => return Ok(()),
        }
        self.wait_for_workers()
    }

    fn restart_nginx(&mut self, shutdown: Shutdown) {
        match shutdown {
            Shutdown::Graceful => self.nginx.quit(),
            Shutdown::Fast => self.nginx.stop(),
            Shutdown::Kill => self.nginx.kill(),
            Shutdown::BinaryUpgrade => {
                let old_master = self.nginx.master_pid();
                self.nginx.start_upgrade();
                self.nginx.finish_upgrade();
                // nginx ignores the next upgrade while the old master runs.
                return wait_until("the old master to exit", || !is_running(old_master));
            }
        }
        self.nginx.restart();
    }

    /// Waits until every worker has had a request decided by Redis, unless there is an outage.
    pub(super) fn wait_for_workers(&self) -> Result<(), Mismatch> {
        if self.redis.is_none() || self.model.outage.is_some() {
            return Ok(());
        }
        let (probe, mut answers) = (Request::get("/").header("Host", "probe"), HashSet::new());
        wait_for_match(|| {
            answers.extend(
                (0..4)
                    .map(|_| self.nginx.send(&probe).text())
                    .filter(|text| text.ends_with(" redis")),
            );
            compare_values(
                "the number of workers that reach Redis",
                answers.len(),
                self.model.configuration.worker_count,
            )
        })
    }
}
