//! Translates a row into an nginx configuration with one `server` for each [`Side`].

use testbed::{Config, batch, project_root};

use super::key::KEY_DIRECTIVES;
use super::row::{Cost, EXPLICIT_COST, LimitKind, Row, Scenario, Zone};

const CONCURRENCY_LIMIT: usize = 100;
const LOG_VARIABLES: [&str; 4] = [
    "$origin_limit_status",
    "$origin_limit_tier",
    "$origin_limit_zone",
    "$origin_limit_remaining",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    /// No limiter.
    Baseline,
    /// nginx's own modules.
    Peer,
    /// origin_limit.
    Module,
}

impl Side {
    pub const ALL: [Self; 3] = [Self::Baseline, Self::Peer, Self::Module];

    /// The `server_name`, and the prefix of zone names. Equal lengths cost the same to parse.
    pub fn get_host(self) -> &'static str {
        ["base", "peer", "ours"][self as usize]
    }

    pub fn format_zone_name(self, zone_index: usize) -> String {
        format!("{}{zone_index}", self.get_host())
    }
}

/// `request_limit` is the number of requests that each key may make. `sides` orders the servers.
pub fn build_config(
    row: &Row,
    request_limit: usize,
    sides: [Side; 3],
    needs_realip: bool,
) -> Config {
    let dry_run = match row.scenario {
        Scenario::DryRun => "on",
        _ => "off",
    };
    let log_level = match row.scenario {
        Scenario::Refused { is_logged: true } => "error",
        _ => "crit",
    };
    let mut http = format!(
        "limit_req_status 429; limit_req_dry_run {dry_run}; origin_limit_dry_run {dry_run};
error_log /dev/null {log_level};
variables_hash_max_size 4096; variables_hash_bucket_size 128;{KEY_DIRECTIVES}"
    );
    if needs_realip {
        http += "set_real_ip_from 127.0.0.1;\n";
    }
    if row.scenario == Scenario::Lua {
        let root = project_root().display();
        http += &format!("lua_package_path '{root}/lua/?.lua;;';\n");
    }
    for side in sides {
        http += &Server::new(row, side, request_limit).format_directives();
    }
    if !row.banned_keys.is_empty() {
        http += "server { listen @ADDR2@; location / { origin_limit_api write=on; } }";
    }
    let config = Config::new(http + batch::HTTP_DIRECTIVES).workers(row.worker_count);
    match row.worker_count {
        1 if row.scenario == Scenario::Lua => config.on_system_nginx(),
        1 => config,
        _ => config.main("worker_cpu_affinity auto;"),
    }
}

/// The directives of one side, by context.
struct Server<'a> {
    row: &'a Row,
    side: Side,
    request_limit: usize,
    http: Vec<String>,
    location: Vec<String>,
}

impl<'a> Server<'a> {
    fn new(row: &'a Row, side: Side, request_limit: usize) -> Self {
        let mut server = Self {
            row,
            side,
            request_limit,
            http: Vec::new(),
            location: Vec::new(),
        };
        let implementation = match (side, row.scenario) {
            (Side::Module, Scenario::Control) => Side::Peer,
            _ => side,
        };
        if row.scenario == Scenario::Lua {
            server.add_lua_limiter();
            return server;
        }
        for (index, zone) in row.zones.iter().enumerate() {
            let name = side.format_zone_name(index);
            match implementation {
                Side::Baseline => {}
                Side::Peer => server.add_builtin_limit(&name, zone),
                Side::Module => {
                    server.add_module_zone(&name, zone);
                    server.add_module_limit(&name, zone);
                }
            }
        }
        if implementation == Side::Peer {
            server.add_fixed_headers();
        }
        server.add_access_log(implementation);
        server
    }

    /// Each side is a `server`, because name lookup is a hash and location lookup is a tree.
    fn format_directives(&self) -> String {
        format!(
            "\n{}
server {{
    listen @ADDR@;
    server_name {};
    access_log off;
    location / {{
        {}
        empty_gif;
    }}
}}\n",
            self.http.join("\n"),
            self.side.get_host(),
            self.location.join("\n        "),
        )
    }

    fn get_permit_limit(&self, zone: &Zone) -> usize {
        self.request_limit * zone.get_reserved_cost().max(zone.final_cost.unwrap_or(0))
    }

    /// Defines `$name` as a `map` of `source`, which has no match in any request.
    fn add_map(&mut self, source: &str, name: &str, default: &str) -> String {
        let map = format!("map {source} ${name} {{ 502 \"\"; default {default}; }}");
        self.http.push(map);
        format!("${name}")
    }

    fn add_module_zone(&mut self, name: &str, zone: &Zone) {
        let key = zone.key.get_variable();
        let mut limit = match zone.kind {
            LimitKind::Rate => "1r/m".to_owned(),
            LimitKind::Concurrency => CONCURRENCY_LIMIT.to_string(),
            _ => self.get_permit_limit(zone).to_string(),
        };
        if zone.has_plan {
            let plan = self.add_map(key, &format!("{name}_plan"), &limit);
            limit = format!("{plan} default={limit}");
        }
        let mut parameters = match zone.kind {
            LimitKind::Window(window) => format!("quota={limit} window={window}"),
            LimitKind::Calendar => format!("quota={limit} period=month timezone=Europe/Berlin"),
            LimitKind::Rate => format!("rate={limit}"),
            LimitKind::Concurrency => format!("concurrency={limit}"),
            LimitKind::Guard(index) => {
                let guarded_zone = self.side.format_zone_name(index);
                format!("guards={guarded_zone} keys_per_ip=20")
            }
        };
        if zone.is_origin {
            parameters += " tier=origin";
        }
        if zone.has_ban {
            parameters += " ban=1h";
        }
        if zone.has_state_file {
            parameters += &format!(" state={name}.state");
        }
        let size = self.row.zone_size;
        (self.http).push(format!(
            "origin_limit_zone {key} zone={name}:{size} {parameters};"
        ));
    }

    fn add_module_limit(&mut self, name: &str, zone: &Zone) {
        let mut directive = format!("origin_limit zone={name}");
        if zone.kind == LimitKind::Rate {
            directive += &format!(" burst={} nodelay", self.get_permit_limit(zone));
        }
        let cost = EXPLICIT_COST.to_string();
        match zone.cost {
            Cost::Default => {}
            Cost::Constant => directive += &format!(" cost={cost}"),
            Cost::Mapped => {
                let variable = self.add_map("$request_method", &format!("{name}_cost"), &cost);
                directive += &format!(" cost={variable}");
            }
        }
        if let Some(cost) = zone.final_cost {
            let variable = self.add_map("$status", &format!("{name}_final"), &cost.to_string());
            directive += &format!(" settle={variable}");
        }
        self.location.push(directive + ";");
    }

    /// `limit_conn` for a concurrency limit, and otherwise `limit_req` at a rate so low that no
    /// key expires during a run.
    fn add_builtin_limit(&mut self, name: &str, zone: &Zone) {
        let mut key = zone.key.get_builtin_variable().to_owned();
        if zone.has_plan {
            // nginx's idiom for plans: a `map` returns the key only for the clients of this plan.
            key = self.add_map(&key, &format!("{name}_plan"), &key);
        }
        let (size, burst) = (self.row.zone_size, self.request_limit);
        let (declaration, limit) = match zone.kind {
            LimitKind::Concurrency => (
                format!("limit_conn_zone {key} zone={name}:{size};"),
                format!("limit_conn {name} {CONCURRENCY_LIMIT};"),
            ),
            _ => (
                format!("limit_req_zone {key} zone={name}:{size} rate=1r/m;"),
                format!("limit_req zone={name} burst={burst} nodelay;"),
            ),
        };
        self.http.push(declaration);
        self.location.push(limit);
        if zone.cost == Cost::Mapped {
            self.add_map_evaluation("$request_method", &format!("{name}_cost"));
        }
        if zone.final_cost.is_some() {
            self.add_map_evaluation("$status", &format!("{name}_final"));
        }
    }

    /// Evaluates a `map` once per request, as the false condition of an `access_log`.
    fn add_map_evaluation(&mut self, source: &str, name: &str) {
        let condition = self.add_map(source, name, "0");
        (self.location).push(format!("access_log /dev/null combined if={condition};"));
    }

    /// Adds the headers that origin_limit sends for this row, with constant values.
    fn add_fixed_headers(&mut self) {
        let has_origin_zone = self.row.zones.iter().any(|zone| zone.is_origin);
        let is_refused = matches!(self.row.scenario, Scenario::Refused { .. });
        let limit = self.request_limit;
        let headers = [
            (is_refused, "Retry-After 3600"),
            (is_refused, "x-should-retry false"),
            (has_origin_zone, &format!("X-RateLimit-Limit {limit}")),
            (
                has_origin_zone,
                &format!("X-RateLimit-Remaining {}", limit - 1),
            ),
            (has_origin_zone, "X-RateLimit-Reset 3600"),
            (has_origin_zone, "X-RateLimit-Tier origin"),
            (is_refused && !has_origin_zone, "X-RateLimit-Tier edge"),
        ];
        for (_, header) in headers.iter().filter(|(is_sent, _)| *is_sent) {
            self.location.push(format!("add_header {header} always;"));
        }
    }

    fn add_access_log(&mut self, implementation: Side) {
        let count = self.row.log_variable_count;
        if count == 0 {
            return;
        }
        let variables = match implementation {
            Side::Baseline => Vec::new(),
            Side::Peer if self.row.has_only_concurrency_zones() => {
                vec!["$limit_conn_status"; count]
            }
            Side::Peer => vec!["$limit_req_status"; count],
            Side::Module => LOG_VARIABLES[..count].to_vec(),
        };
        let (name, variables) = (self.side.get_host(), variables.join(" "));
        (self.http).push(format!("log_format {name} '$status {variables}';"));
        (self.location).push(format!("access_log /dev/null {name} buffer=64k;"));
    }

    /// All sides run the same Lua prologue, so the baseline includes the cost of entering Lua.
    fn add_lua_limiter(&mut self) {
        let (row, name) = (self.row, self.side.format_zone_name(0));
        let refusal_condition = match self.side {
            Side::Baseline => "false".to_owned(),
            Side::Peer => {
                (self.http).push(format!("lua_shared_dict {name} {};", row.zone_size));
                format!(
                    "ngx.shared.{name}:incr(key, 1, 0, 3600) > {}",
                    self.request_limit
                )
            }
            Side::Module => {
                self.add_module_zone(&name, &row.zones[0]);
                format!("not limits.incoming('{name}', key, 1)")
            }
        };
        self.location.push(format!(
            "access_by_lua_block {{
            local limits, key = require 'resty.origin_limit', ngx.var.args
            if {refusal_condition} then return ngx.exit(429) end
        }}"
        ));
    }
}
