//! What the generator draws, and the model and the driver both read: a configuration and its steps.

pub const HOUR: u64 = 3600;
pub const DAY: u64 = 24 * HOUR;
/// `ban_max=`. No ban ends, or is forgotten, at a multiple of `CLOCK_STEP`.
pub const MAX_BAN: u64 = 187 * HOUR;
pub const MANUAL_BAN_DURATION: u64 = 30 * HOUR;
pub const OVERRIDE_DURATION: u64 = 60 * HOUR;
/// Longer than every window, and long enough to drain every rate.
pub const CLOCK_STEP: u64 = 25 * HOUR;
/// Requests per day of a `rate=` zone. Less than one permit leaks during a scenario.
pub const DEFAULT_RATE: u64 = 240;
/// Requests per day of a `rate=` zone under any positive plan or override.
pub const RAISED_RATE: u64 = 480;
/// A model's name, and its prices in tenths for input, cached input and output.
pub const PRICES: [(&str, [u64; 3]); 2] = [("tiny", [5, 1, 15]), ("huge", [10, 3, 12])];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeySource {
    Header,
    Bearer,
    Query,
    Cookie,
    Field,
    Address,
    /// `$arg_user`, which can be empty.
    Argument,
    Constant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Period {
    Day,
    Week,
    Month,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Calendar {
    pub period: Period,
    pub timezone: &'static str,
    pub anchor: i8,
    pub overage_percent: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Window {
        seconds: u64,
    },
    Calendar(Calendar),
    /// The zone's `limit` is `burst + 1`.
    Rate,
    Concurrency,
    /// A fast rate that delays requests and never refuses one.
    Delay,
    Bandwidth {
        is_upload: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tier {
    Edge,
    Origin,
    Upstream,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fallback {
    Auto,
    Allow,
    Deny,
}

/// The zone at index N is named `zN`.
#[derive(Clone, Debug)]
pub struct Zone {
    pub key: KeySource,
    pub ignores_case: bool,
    pub kind: Kind,
    pub limit: u64,
    pub tier: Tier,
    pub has_plans: bool,
    pub rejects_empty_key: bool,
    pub ban_seconds: Option<u64>,
    pub has_state_file: bool,
    /// `Some` in a zone with `redis=`.
    pub fallback: Option<Fallback>,
    pub has_slack: bool,
    pub size_kilobytes: u64,
}

impl Zone {
    /// Whether the model predicts the zone's usage, which is then independent of timing.
    pub fn is_counted(&self) -> bool {
        !matches!(self.kind, Kind::Delay | Kind::Bandwidth { .. })
    }

    pub fn has_final_costs(&self) -> bool {
        self.is_counted() && self.kind != Kind::Concurrency
    }

    pub fn is_billing(&self) -> bool {
        matches!(self.kind, Kind::Calendar(_))
    }

    pub fn is_in_redis(&self) -> bool {
        self.fallback.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meter {
    Tokens,
    InputTokens,
    OutputTokens,
    Price,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cost {
    Fixed(u64),
    Variable,
    Metered { meter: Meter, has_cutoff: bool },
    Messages,
}

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub zone: usize,
    pub cost: Cost,
    pub has_settle: bool,
    pub is_dry_run: bool,
}

/// The directives that a location, an upstream and a stream server have in common.
#[derive(Clone, Debug, Default)]
pub struct Block {
    pub limits: Vec<Limit>,
    pub is_dry_run: bool,
    pub has_bypass: bool,
    pub status: Option<u16>,
}

/// Only the first limit of a gate with a queue can refuse. It is a `concurrency=` zone with one key.
#[derive(Clone, Copy, Debug)]
pub struct Queue {
    pub capacity: usize,
    pub has_priorities: bool,
    /// `fair_by=`, with all requests in one tenant.
    pub fair_by: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub struct Gate {
    pub block: Block,
    pub queue: Option<Queue>,
    /// Whether a 502 is tried again, once.
    pub has_retries: bool,
    pub retry_zone: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Content {
    Proxy,
    Return,
    LanguageModel,
    WebSocket,
    /// A `server` of the `stream` block, which inherits nothing.
    Stream,
}

/// An internal redirect to location 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Redirect {
    TryFiles,
    /// `X-Accel-Redirect` in a 200 response.
    Accel,
    /// `error_page` for a backend's 500.
    BackendError,
    /// `error_page` for the location's refusals.
    Refusal,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeaderStyle {
    pub has_x_ratelimit: bool,
    pub has_tier: bool,
    pub draft: Option<u8>,
}

#[derive(Clone, Debug)]
pub struct Location {
    pub content: Content,
    pub block: Block,
    pub is_off: bool,
    pub has_auth_request: bool,
    pub header_style: HeaderStyle,
    pub gate: Option<Gate>,
    pub redirect: Option<Redirect>,
}

#[derive(Clone, Debug)]
pub struct Configuration {
    pub worker_count: usize,
    pub zones: Vec<Zone>,
    pub server_limits: Vec<Limit>,
    pub locations: Vec<Location>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http1,
    Http2,
    Http3,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plan {
    Missing,
    Invalid,
    Unlimited,
    Number(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    OpenAi,
    Responses,
    Anthropic,
}

/// A request to a language model, and the usage that the backend reports for it.
#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub api: Api,
    pub model: &'static str,
    pub is_stream: bool,
    pub max_tokens: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
}

/// The text and the unknown fields in the body of a `Completion` have four times this many bytes.
pub const ESTIMATED_INPUT_TOKENS: u64 = 6;

#[derive(Clone, Debug)]
pub struct ClientRequest {
    pub id: usize,
    pub location: usize,
    pub protocol: Protocol,
    /// The last byte of the client's loopback address.
    pub host: u8,
    /// The credential, which is sent in the query, and in the headers and the body if there are any.
    pub user: Option<&'static str>,
    pub has_headers: bool,
    pub has_body: bool,
    /// Whether the query repeats the credential with another value.
    pub is_ambiguous: bool,
    pub plan: Plan,
    pub cost: Option<u64>,
    pub final_cost: Option<u64>,
    pub priority: u8,
    pub is_bypassing: bool,
    pub is_authorized: bool,
    /// Whether the backend delays its first response until a `Step::Release`.
    pub is_held: bool,
    /// The backend answers this many tries with 502, and then with `backend_status`.
    pub failure_count: usize,
    pub backend_status: u16,
    pub completion: Option<Completion>,
    pub message_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Ban,
    Unban,
    Reset,
    Override(Option<u64>),
    Credit { amount: u64, idempotency_key: u8 },
    SetUsage(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit {
    None,
    Resize { zone: usize, size_kilobytes: u64 },
    Limit { zone: usize, limit: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shutdown {
    Graceful,
    Fast,
    Kill,
    BinaryUpgrade,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outage {
    Partition,
    /// Redis runs each command, but its reply is lost.
    LostReplies,
}

/// A `selector` chooses one of the requests or keys that exist when the step runs.
#[derive(Clone, Debug)]
pub enum Step {
    Send(ClientRequest),
    Release { selector: usize },
    Abort { selector: usize },
    CallApi { selector: usize, action: Action },
    Reload(Edit),
    Restart(Shutdown),
    KillWorkers,
    StartOutage(Outage),
    EndOutage,
    FlushRedis,
    AdvanceClock { seconds: u64 },
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub configuration: Configuration,
    pub has_fake_clock: bool,
    pub steps: Vec<Step>,
}
