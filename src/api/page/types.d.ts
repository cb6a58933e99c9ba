// Types of the API's responses and of shared script values. Used only by the type checker.

type Counter = "allowed" | "delayed" | "rejected" | "stale" | "dry_run_rejected" | "fallback";
type Histogram = { bounds_seconds: number[]; counts: number[] };
type Zone = {
  name: string; key: string; kind: string; limit: number; period_ms: number | null; period?: string | null;
  has_plans: boolean; adaptive_ratio: number | null; in_flight: number | null; redis: string | null;
  keys: number; capacity: number; live_evictions: number; needs_realip: boolean; bytes?: number | null; bans: number; overrides: number;
  tiers: ({ tier: string } & Record<Counter, number>)[];
};
type Queue = { upstream: string; depth: number; capacity: number; wait: Histogram };
type Redis = { name: string; up: boolean; nodes: number; outages: number; failures: number; latency: Histogram };
type Snapshot = {
  version: string; clock_ms: number; writes: "allowed" | "needs_token" | "off";
  zones: Zone[]; queues: Queue[]; redis: Redis[];
};

type NamedKey = { id: string; label: string | null };
type KeyRow = NamedKey & { per_second?: number; banned?: boolean; expires_ms?: number; limit?: number; automatic?: boolean };
type DryRuns = "all" | "some" | "none";
type TopKeys = { refused: KeyRow[]; admitted: KeyRow[]; dry_runs: DryRuns };
type BanPage = { bans: KeyRow[]; overrides: KeyRow[]; total_bans: number; total_overrides: number; next: string | null };
type UsageRow = NamedKey & { start: string; end: string; limit: number | null; credit: number; used: number; overage: number };
type Lookup = NamedKey & {
  source: string; limit: number | null; used: number; remaining: number | null; reset_ms: number; credit?: number;
  passes: boolean | null; reason: string | null; retry_ms: number | null; unknown: string[]; dry_runs: DryRuns; pending?: boolean;
  ban: { expires_ms: number } | null; override: { expires_ms: number; limit: number } | null;
};

type Action = "lookup" | "reset" | "ban" | "unban" | "override" | "end-override" | "credit";
/** A key in a zone: `selector` identifies it to the API, and `name` is its display text. */
type Subject = { zone: string; name: string; selector: { key: string } | { id: string } };
type Message = [Severity, string];
/** The key whose state the page shows. `writeResult` describes the last write to it. */
type Watch = {
  subject: Subject; parameters: object; writeResult?: Message;
  lookup?: Lookup; receivedAt: number; error?: string; isRefreshing?: boolean;
};

type Severity = "good" | "warn" | "bad" | "info" | "other" | "plain";
type Content = Node | string;
/** A value for the interval between two snapshots. */
type Interval = { fromMs: number; toMs: number; value: number };
type Line = { severity: Severity; intervals: Interval[] };
type Card = {
  name: string; description: string; unit: string; lines: Line[]; tags: [string, Severity][];
  values: [label: string, value: string, note: string, severity: Severity][];
  meters: [label: string, value: string, share: number, severity: Severity][];
};
