//! Draws traffic, API calls and faults for a configuration.

use super::{Generator, Profile};
use crate::combinations::scenario::*;

const STEP_COUNT: usize = 120;

impl Generator {
    pub(super) fn draw_steps(&mut self, configuration: &Configuration) -> Vec<Step> {
        (0..STEP_COUNT)
            .map(|id| self.draw_step(id, configuration))
            .collect()
    }

    fn draw_step(&mut self, id: usize, configuration: &Configuration) -> Step {
        let selector = self.rng.usize(..1000);
        match (self.rng.u8(..100), self.profile) {
            (0..9, _) => Step::Release { selector },
            (9..12, _) => Step::Abort { selector },
            (12..24, _) => Step::CallApi {
                selector,
                action: self.draw_action(),
            },
            (24..26, _) => Step::Reload(self.draw_edit(configuration)),
            (26, _) => {
                use Shutdown::*;
                Step::Restart(self.choose_from(&[Graceful, Fast, Kill, BinaryUpgrade]))
            }
            (27, _) => Step::KillWorkers,
            (28..33, Profile::LocalWithFakeClock) => Step::AdvanceClock {
                seconds: CLOCK_STEP * self.choose_from(&[1, 1, 1, 2, 7, 30]),
            },
            (28..30, Profile::FailingRedis) => {
                Step::StartOutage(self.choose_from(&[Outage::Partition, Outage::LostReplies]))
            }
            (30..35, Profile::FailingRedis) => Step::EndOutage,
            (35..37, Profile::FailingRedis) => Step::FlushRedis,
            _ => Step::Send(self.draw_request(id, configuration)),
        }
    }

    fn draw_action(&mut self) -> Action {
        match self.rng.u8(..14) {
            0 => Action::Ban,
            1..4 => Action::Unban,
            4..7 => Action::Reset,
            7..9 => Action::Override(Some(self.choose_from(&[0, 3, 20, 70]))),
            9 => Action::Override(None),
            10..12 => Action::Credit {
                amount: self.rng.u64(1..20),
                idempotency_key: self.rng.u8(..3),
            },
            _ => Action::SetUsage(self.rng.u64(..20)),
        }
    }

    fn draw_edit(&mut self, configuration: &Configuration) -> Edit {
        let zone = self.rng.usize(..configuration.zones.len());
        match self.rng.u8(..4) {
            0 => Edit::None,
            // At least 2, so that no fixed cost exceeds the limit.
            1 => Edit::Limit {
                zone,
                limit: self.draw_zone_limit(configuration.zones[zone].kind).max(2),
            },
            _ => Edit::Resize {
                zone,
                size_kilobytes: self.choose_from(&[32, 128, 256]),
            },
        }
    }

    fn draw_completion(&mut self) -> Completion {
        Completion {
            api: self.choose_from(&[Api::OpenAi, Api::Responses, Api::Anthropic]),
            model: self.choose_from(&[PRICES[0].0, PRICES[1].0, "next"]),
            is_stream: self.rng.bool(),
            max_tokens: self.rng.u64(1..=6),
            input_tokens: self.rng.u64(1..=8),
            output_tokens: self.rng.u64(1..=9),
        }
    }

    fn draw_request(&mut self, id: usize, configuration: &Configuration) -> ClientRequest {
        let index = self.rng.usize(..configuration.locations.len());
        let location = &configuration.locations[index];
        let content = location.content;
        let has_queue = location
            .gate
            .as_ref()
            .is_some_and(|gate| gate.queue.is_some());
        let is_http = !matches!(content, Content::Stream | Content::WebSocket);
        let is_held =
            content != Content::WebSocket && self.draw_percent(if has_queue { 60 } else { 12 });
        let protocol = match self.rng.u8(..100) {
            0..15 if is_http => Protocol::Http2,
            // The HTTP/3 client blocks until its response is complete.
            15..20
                if is_http
                    && !is_held
                    && !has_queue
                    && crate::capabilities::is_declared("http3") =>
            {
                Protocol::Http3
            }
            _ => Protocol::Http1,
        };
        // Neither the HTTP/3 client nor the WebSocket client can add headers.
        let has_headers = protocol != Protocol::Http3 && content != Content::WebSocket;
        let user =
            self.choose_from(&[Some("dana"), Some("dana"), Some("DANA"), Some("eric"), None]);
        let host = self.rng.u8(1..=2);
        ClientRequest {
            id,
            location: index,
            protocol,
            host: if has_headers { host } else { 1 },
            user,
            has_headers,
            has_body: content == Content::LanguageModel || (is_http && self.rng.bool()),
            is_ambiguous: user.is_some() && self.draw_percent(3),
            plan: match self.rng.u8(..20) {
                0 => Plan::Number(0),
                1 => Plan::Invalid,
                2..4 => Plan::Unlimited,
                4..10 => Plan::Number(self.choose_from(&[4, 15, 50])),
                _ => Plan::Missing,
            },
            cost: self
                .draw_percent(80)
                .then(|| self.choose_from(&[0, 1, 2, 2, 3, 7])),
            final_cost: self
                .draw_percent(80)
                .then(|| self.choose_from(&[0, 0, 1, 2, 5, 12])),
            priority: self.rng.u8(..3),
            is_bypassing: self.draw_percent(10),
            is_authorized: self.draw_percent(85),
            is_held,
            failure_count: if is_http {
                self.choose_from(&[0, 0, 0, 0, 1, 1, 2])
            } else {
                0
            },
            backend_status: if is_http {
                self.choose_from(&[200, 200, 200, 200, 404, 500])
            } else {
                200
            },
            completion: (content == Content::LanguageModel).then(|| self.draw_completion()),
            message_count: self.rng.usize(..6),
        }
    }
}
