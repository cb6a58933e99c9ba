// Renders a card for each zone, queue and Redis connection, and filters the cards.

/**
 * @type {[Counter, string, Severity, boolean][]} Each counter's name, label, severity, and whether
 * it is shown when 0.
 */
const COUNTERS = [
  ["allowed", "allowed", "good", true],
  ["delayed", "delayed", "warn", true],
  ["rejected", "refused", "bad", true],
  ["stale", "stale", "other", false],
  ["dry_run_rejected", "dry run", "info", false],
  ["fallback", "fallback", "info", false],
];

/** @type {(label: string, current: Histogram, previous?: Histogram) => Card["values"][number]} */
const createP99Value = (label, current, previous) => {
  const [ms, maxBoundMs] = [computeP99(current, previous), 1000 * Math.max(...current.bounds_seconds)];
  const text = ms > maxBoundMs ? `> ${formatDuration(maxBoundMs)}` : `≤ ${formatDuration(ms)}`;
  return [label, ms ? text : "none", "last minute", "other"];
};

/** @type {(label: string, used: number, capacity: number) => Card["meters"][number]} */
const createMeter = (label, used, capacity) =>
  [label, `${formatInteger(used)} of ${formatInteger(capacity)}`, used / capacity || 0, used > 0.85 * capacity ? "warn" : "info"];

/** @type {(zone: Zone) => Card} */
const buildZoneCard = (zone) => {
  const [limit, unitText] = [zone.limit * (zone.adaptive_ratio ?? 1), formatLimitUnit(zone)];
  /** @type {Card} */
  const card = {
    name: zone.name,
    description: `${zone.kind} of ${zone.kind === "bandwidth" ? `${formatBytes(zone.limit)}/s` : `${formatInteger(zone.limit)} ${unitText}`}${zone.has_plans ? " or a plan" : ""}, by ${zone.key}`,
    unit: "requests/s",
    tags: zone.tiers.map(({ tier }) => [tier, "info"]),
    lines: [],
    values: [],
    meters: [createMeter("keys", zone.keys, zone.capacity)],
  };
  for (const [counter, label, severity, showWhenZero] of COUNTERS) {
    if (!showWhenZero && sumCounter(zone, counter) === 0) continue;
    const intervals = computeRates(zone, (pastZone) => sumCounter(pastZone, counter));
    card.lines.push({ severity, intervals });
    card.values.push([label, formatRate(computeCurrentRate(intervals)), `${formatCompact(sumCounter(zone, counter))} in all`, severity]);
  }
  if (typeof zone.bytes === "number") {
    const intervals = computeRates(zone, (pastZone) => pastZone.bytes ?? 0);
    Object.assign(card, { unit: "bytes/s", lines: [{ severity: "other", intervals }] });
    card.values.unshift(["throughput", `${formatBytes(computeCurrentRate(intervals))}/s`, `${formatBytes(zone.bytes)} in all`, "other"]);
  }
  if (zone.redis !== null) card.tags.push([`redis ${zone.redis}`, "other"]);
  if (zone.live_evictions) card.tags.push([`${formatCompact(zone.live_evictions)} evicted`, "bad"]);
  if (zone.bans) card.tags.push([formatCount(zone.bans, "ban"), "bad"]);
  if (zone.overrides) card.tags.push([formatCount(zone.overrides, "override"), "warn"]);
  if (zone.in_flight !== null) card.meters.push(createMeter("in flight", zone.in_flight, limit * Math.max(1, zone.keys)));
  if (zone.adaptive_ratio !== null) {
    const ratio = zone.adaptive_ratio;
    card.meters.push(["adaptive limit", `${formatInteger(limit)} ${unitText}, ${formatInteger(100 * ratio)}%`, ratio, ratio < 1 ? "warn" : "good"]);
  }
  return card;
};

/** @type {(queue: Queue) => Card} */
const buildQueueCard = (queue) => {
  /** @type {(snapshot: Snapshot) => Queue | undefined} */
  const selectMetrics = (snapshot) => snapshot.queues.find(({ upstream }) => upstream === queue.upstream);
  return {
    name: queue.upstream,
    description: "fetches that wait for this upstream",
    unit: "waiting",
    tags: [["queue", "info"]],
    lines: [{ severity: "warn", intervals: computeIntervals(selectMetrics, (current) => current.depth) }],
    values: [["waiting", formatInteger(queue.depth), "now", "warn"], createP99Value("p99 wait", queue.wait, selectMetrics(snapshots[0])?.wait)],
    meters: [createMeter("capacity", queue.depth, queue.capacity)],
  };
};

/** @type {(redis: Redis) => Card} */
const buildRedisCard = (redis) => {
  /** @type {(snapshot: Snapshot) => Redis | undefined} */
  const selectMetrics = (snapshot) => snapshot.redis.find(({ name }) => name === redis.name);
  const maxBoundMs = 1000 * Math.max(...redis.latency.bounds_seconds);
  return {
    name: redis.name,
    description: `Redis, shared by ${formatCount(redis.nodes, "node")}`,
    unit: "ms, p99",
    tags: [redis.up ? ["up", "good"] : ["down: on fallback", "bad"]],
    lines: [{ severity: "other", intervals: computeIntervals(selectMetrics, (current, previous) => Math.min(maxBoundMs, computeP99(current.latency, previous.latency))) }],
    values: [
      createP99Value("p99 latency", redis.latency, selectMetrics(snapshots[0])?.latency),
      ["failed calls", formatCompact(redis.failures), "in all", "warn"],
      ["outages", formatCompact(redis.outages), "in all", "bad"],
    ],
    meters: [],
  };
};

/** @type {(card: Card, nowMs: number, isZone: boolean) => Element} */
const renderCard = (card, nowMs, isZone) =>
  createElement("article", { class: "card", "data-key": `${card.unit} ${card.name}` },
    createElement("div", { class: "title" },
      createElement("h2", {}, card.name),
      createElement("span", { class: "tags" }, ...card.tags.map(([text, severity]) => createElement("span", { class: `tag ${severity}` }, text)))),
    createElement("p", { class: "about note" }, card.description),
    renderPlot(card.lines, card.unit, nowMs),
    ...(isZone ? [createElement("p", { class: "window note", "data-key": "window" }, `Rates over the last ${RATE_WINDOW_MS / 1000} s`)] : []),
    createElement("dl", { class: "values" }, ...card.values.map(([label, value, note, severity]) =>
      createElement("div", { class: severity, "data-key": label }, createElement("dt", {}, label), createElement("dd", {}, value, createElement("small", {}, note))))),
    ...card.meters.map(([label, value, ratio, severity]) =>
      createElement("div", { class: `meter note ${severity}`, "data-key": label },
        createElement("span", {}, label), createElement("span", {}, value), createElement("progress", { value: ratio, "aria-label": label }))),
    ...(isZone ? [createKeysButton(card.name)] : []));

const filterField = queryElement("#filter", HTMLInputElement);

const showCards = () => {
  const snapshot = snapshots.at(-1);
  if (!snapshot) return;
  const filterTerms = filterField.value.toLowerCase().split(/\s+/);
  /** @type {(cards: Card[], isZone: boolean) => Element[]} */
  const renderMatchingCards = (cards, isZone) => cards
    .filter(({ name, description, tags }) => filterTerms.every((term) => [name, description, ...tags.map(([text]) => text)].join(" ").toLowerCase().includes(term)))
    .map((card) => renderCard(card, snapshot.clock_ms, isZone));
  const zones = renderMatchingCards(snapshot.zones.map(buildZoneCard), true);
  const services = renderMatchingCards([...snapshot.queues.map(buildQueueCard), ...snapshot.redis.map(buildRedisCard)], false);
  const emptyNotice = createElement("p", { class: "note" }, snapshot.zones.length ? "Nothing matches the filter." : "No zone is declared.");
  renderChildren(queryElement("#zones", HTMLElement), zones.length + services.length ? zones : [emptyNotice]);
  renderChildren(queryElement("#services", HTMLElement), services);
};

filterField.addEventListener("input", () => {
  showCards();
  queryElement(".cards", HTMLElement).scrollIntoView();
});

filterField.addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  /** @type {HTMLElement | null} */ (document.querySelector(".cards button"))?.focus();
});
