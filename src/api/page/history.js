// Stores the last minute of snapshots, and computes rates from them.

const POLL_INTERVAL_MS = 1000;
const HISTORY_MS = 60_000;
const RATE_WINDOW_MS = 5000;
/** After this many ms without a snapshot, the page is marked stale and its plots show a gap. */
const STALE_AFTER_MS = 2500;

/** @type {Snapshot[]} Oldest first. */
let snapshots = [];

/** @type {(snapshot: Snapshot) => void} */
const storeSnapshot = (snapshot) => {
  const getAgeMs = (/** @type {Snapshot} */ stored) => snapshot.clock_ms - stored.clock_ms;
  snapshots = [...snapshots.filter((stored) => getAgeMs(stored) > 0 && getAgeMs(stored) <= HISTORY_MS + STALE_AFTER_MS), snapshot];
};

/** @type {(name: string, snapshot?: Snapshot) => Zone | undefined} */
const findZone = (name, snapshot = snapshots.at(-1)) => snapshot?.zones.find((zone) => zone.name === name);

/** @type {(zone: Zone, counter: Counter) => number} */
const sumCounter = (zone, counter) => zone.tiers.reduce((sum, tier) => sum + tier[counter], 0);

/**
 * Computes a value for each pair of consecutive snapshots that are at most `STALE_AFTER_MS` apart
 * and for which `selectMetrics` returns a value.
 * @type {<T>(selectMetrics: (snapshot: Snapshot) => T | undefined,
 *   value: (current: T, previous: T, seconds: number) => number) => Interval[]}
 */
const computeIntervals = (selectMetrics, value) =>
  snapshots.slice(1).flatMap((snapshot, index) => {
    const [current, previous] = [selectMetrics(snapshot), selectMetrics(snapshots[index])];
    const [fromMs, toMs] = [snapshots[index].clock_ms, snapshot.clock_ms];
    if (!current || !previous || toMs - fromMs > STALE_AFTER_MS) return [];
    // A negative value means that a restart reset the counters.
    return [{ fromMs, toMs, value: value(current, previous, (toMs - fromMs) / 1000) }].filter(({ value }) => value >= 0);
  });

/** @type {(zone: Zone, getCount: (zone: Zone) => number) => Interval[]} */
const computeRates = ({ name }, getCount) =>
  computeIntervals((snapshot) => findZone(name, snapshot), (current, previous, seconds) => (getCount(current) - getCount(previous)) / seconds);

/** @type {(rates: Interval[], windowMs: number) => {count: number, seconds: number}} */
const sumRecentEvents = (rates, windowMs) => {
  const startMs = (snapshots.at(-1)?.clock_ms ?? 0) - windowMs;
  const total = { count: 0, seconds: 0 };
  for (const { fromMs, toMs, value } of rates) {
    const seconds = Math.max(0, toMs - Math.max(fromMs, startMs)) / 1000;
    total.count += value * seconds;
    total.seconds += seconds;
  }
  return total;
};

/** @type {(rates: Interval[]) => number} The mean over the last `RATE_WINDOW_MS`. */
const computeCurrentRate = (rates) => {
  const { count, seconds } = sumRecentEvents(rates, RATE_WINDOW_MS);
  return seconds ? count / seconds : 0;
};

/**
 * @type {(current: Histogram, previous?: Histogram) => number} The upper bound of the p99 bucket,
 * in ms.
 */
const computeP99 = (current, previous) => {
  const counts = current.counts.map((count, index) => Math.max(0, count - (previous?.counts[index] ?? 0)));
  let remainingCount = 0.99 * counts.reduce((sum, count) => sum + count);
  if (remainingCount === 0) return 0;
  const bucket = counts.findIndex((count) => (remainingCount -= count) <= 0);
  return 1000 * (current.bounds_seconds[bucket] ?? Infinity);
};
