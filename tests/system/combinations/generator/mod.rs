//! Draws a scenario from a seed.

mod configuration;
mod steps;

use fastrand::Rng;
use jiff::Timestamp;

use super::scenario::Scenario;

/// The features that exclude each other, so that every result is deterministic.
#[derive(Clone, Copy, PartialEq)]
enum Profile {
    Local,
    /// Redis would not follow the clock.
    LocalWithFakeClock,
    /// `fallback=auto` and slack, whose decisions in an outage depend on timing.
    HealthyRedis,
    FailingRedis,
}

struct Generator {
    rng: Rng,
    profile: Profile,
    start_time: Timestamp,
}

impl Generator {
    fn draw_percent(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    fn choose_from<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.rng.usize(..values.len())]
    }
}

/// `start_time` only excludes the time zones in which a day is about to end.
pub fn generate_scenario(seed: u64, start_time: Timestamp) -> Scenario {
    use Profile::*;
    let profiles = [Local, LocalWithFakeClock, HealthyRedis, FailingRedis];
    let mut generator = Generator {
        rng: Rng::with_seed(seed),
        profile: profiles[seed as usize % profiles.len()],
        start_time,
    };
    let configuration = generator.draw_configuration();
    Scenario {
        steps: generator.draw_steps(&configuration),
        has_fake_clock: generator.profile == LocalWithFakeClock,
        configuration,
    }
}
