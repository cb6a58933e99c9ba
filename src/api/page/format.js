// Formats numbers and durations.

const formatCompact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const formatInteger = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;

/** @type {(rate: number) => string} */
const formatRate = (rate) => (rate > 0 && rate < 0.05 ? "<0.1/s" : `${formatCompact(Math.round(10 * rate) / 10)}/s`);

/** @type {(bytes: number) => string} */
const formatBytes = (bytes) => {
  const exponent = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${formatCompact(bytes / 1024 ** exponent)} ${["B", "KiB", "MiB", "GiB", "TiB"][exponent]}`;
};

/** @type {(count: number, noun: string) => string} */
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @type {[name: string, abbreviation: string, ms: number][]} */
const TIME_UNITS = [["day", "d", 86_400_000], ["hour", "h", 3_600_000], ["minute", "min", 60_000], ["second", "s", 1000]];

/** @type {(ms: number) => string} */
const formatDuration = (ms) => {
  const [unit, , unitMs] = TIME_UNITS.find(([, , unitMs]) => ms >= unitMs) ?? [];
  if (!unitMs) return `${formatCompact(ms)} ms`;
  return (ms / unitMs).toLocaleString("en", { style: "unit", unit, unitDisplay: "long", maximumFractionDigits: 1 });
};

/** @type {(ms: number) => string} Formats `ms` in its two largest units, such as "4 min 12 s". */
const formatRemainingTime = (ms) => {
  let remainingMs = 1000 * Math.ceil(Math.max(0, ms) / 1000);
  const parts = TIME_UNITS.filter(([, , unitMs]) => unitMs <= remainingMs).slice(0, 2).map(([, abbreviation, unitMs]) => {
    const count = Math.floor(remainingMs / unitMs);
    remainingMs -= count * unitMs;
    return count ? `${count} ${abbreviation}` : "";
  });
  return parts.join(" ").trim() || "0 s";
};

/** @type {(zone: Zone) => string} */
const formatLimitUnit = ({ kind, period, period_ms }) => {
  if (kind === "bandwidth") return "bytes per second";
  const name = period ?? (period_ms && formatDuration(period_ms).replace(/^1 /, ""));
  return name ? `per ${name}` : "at once";
};

/** @type {(time: string) => string} */
const formatDate = (time) => new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
