//! A cold-cache overload: cache misses at 10 times the origin's capacity, mixed with cache hits.

use std::time::{Duration, Instant};

use super::load::{ArrivalProcess::Uniform, send_open_loop};
use super::origin::{Origin, OriginModel};
use super::{ClientGroup, ENTIRE_RUN, LoadRecording, block_on};
use crate::Config;

pub(super) const ORIGIN_MODEL: OriginModel = OriginModel {
    handler_count: 10,
    service_time: Duration::from_millis(50),
};
pub const CAPACITY: u32 = ORIGIN_MODEL.capacity();
/// Cache misses per second.
pub const MISS_RATE: u32 = 10 * CAPACITY;
/// Cache hits per second.
pub const HIT_RATE: u32 = CAPACITY;
/// The rate limit of each limiter, in fetches per second.
pub const BUDGET: u32 = CAPACITY * 9 / 10;
pub const BURST: u32 = 10;
pub const CONCURRENCY_CAP: usize = 15;

/// The limiter in front of the origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimiterKind {
    None,
    LimitReq,
    Gate,
}

impl LimiterKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "no limiter",
            Self::LimitReq => "limit_req",
            Self::Gate => "origin_limit gate",
        }
    }

    fn build_config(self) -> Config {
        let gate =
            format!("origin_limit zone=budget burst={BURST} nodelay; origin_limit_queue 50;");
        let (upstream, location) = match self {
            Self::None => Default::default(),
            Self::LimitReq => (
                String::new(),
                format!("limit_req zone=peer burst={BURST} nodelay;"),
            ),
            Self::Gate => (gate + "origin_limit zone=inflight;", String::new()),
        };
        let http = format!(
            "proxy_cache_path cache keys_zone=cache:16m;
             limit_req_zone $server_port zone=peer:1m rate={BUDGET}r/s;
             origin_limit_zone $proxy_host zone=budget:1m rate={BUDGET}r/s;
             origin_limit_zone $proxy_host zone=inflight:1m concurrency={CONCURRENCY_CAP};
             upstream origin {{ server @ORIGIN@; keepalive 512; {upstream} }}
             server {{
                 listen @ADDR@ reuseport backlog=4096;
                 error_log logs/error.log crit;
                 location / {{
                     {location}
                     proxy_pass http://origin;
                     proxy_http_version 1.1; proxy_set_header Connection '';
                     proxy_cache cache; proxy_cache_valid 200 1h;
                 }}
             }}"
        );
        Config::new(http).workers(4)
    }

    /// Runs the overload for `seconds`. `ClientGroup::Flood` sends the misses, and
    /// `ClientGroup::Background` the hits.
    pub fn run_overload(self, seconds: f64) -> LoadRecording {
        block_on(async {
            let origin = Origin::start(ORIGIN_MODEL).expect("failed to bind the origin's port");
            let nginx = self.build_config().set("ORIGIN", origin.addr).start();
            let (server, duration) = ([nginx.addr()], Duration::from_secs_f64(seconds));
            let warm_up = send_open_loop(&server, Uniform(1), Duration::from_secs(1), |_| {
                "/hot".into()
            })
            .await;
            assert!(warm_up[0].is_success, "the warm-up request failed");
            origin.take_requests();

            let start = Instant::now();
            let results = tokio::join!(
                send_open_loop(&server, Uniform(MISS_RATE), duration, |index| format!(
                    "/cold/{index}"
                )),
                send_open_loop(&server, Uniform(HIT_RATE), duration, |_| "/hot".into()),
            );
            LoadRecording::new(self.name(), seconds, start, &origin, results.into())
        })
    }
}

/// Formats `storms` as a Markdown table with one row each.
pub fn format_table(storms: &[LoadRecording]) -> String {
    let header = "\
| Shield            | Origin: peak in flight | Busiest second | Errors | Goodput | Hits refused |
| ----------------- | ---------------------: | -------------: | -----: | ------: | -----------: |
";
    let format_row = |storm: &LoadRecording| {
        format!(
            "| {:17} | {:22} | {:14} | {:5.1}% | {:5.0}/s | {:11.1}% |\n",
            storm.name,
            storm.compute_peak_concurrency(ENTIRE_RUN),
            storm.compute_peak_rate(),
            100.0 * storm.compute_error_ratio(storm.load_interval()),
            storm.compute_goodput(storm.load_interval()),
            100.0 * storm.compute_failure_ratio(ClientGroup::Background, ENTIRE_RUN),
        )
    };
    header.to_owned() + &storms.iter().map(format_row).collect::<String>()
}
