// Lists the current problems, the most severe first.

/** A zone stays listed for this long after its last refusal or eviction. */
const PROBLEM_RETENTION_MS = 30_000;

/** @type {(key: string, severity: Severity, text: string, zone?: string) => Element} */
const createProblem = (key, severity, text, zone) =>
  createElement("li", { class: severity, "data-key": key }, createElement("span", { class: "state" }, text), ...(zone ? [createKeysButton(zone)] : []));

/** @type {(zones: Zone[], getCount: (zone: Zone) => number) => {name: string, rate: number, count: number}[]} */
const rankZonesByRate = (zones, getCount) => zones
  .map((zone) => {
    const rates = computeRates(zone, getCount);
    return { name: zone.name, rate: computeCurrentRate(rates), count: Math.round(sumRecentEvents(rates, PROBLEM_RETENTION_MS).count) };
  })
  .filter(({ count }) => count > 0)
  .sort((left, right) => right.rate - left.rate);

/** @type {(snapshot: Snapshot) => {severity: Severity, count: number}} */
const showProblems = ({ redis, queues, zones }) => {
  const criticalProblems = [
    ...redis.filter(({ up }) => !up).map(({ name }) =>
      createProblem(`redis ${name}`, "bad", `Redis ${name} is down. This node decides without it.`)),
    ...queues.filter(({ depth, capacity }) => capacity > 0 && depth >= 0.9 * capacity).map(({ upstream, depth, capacity }) =>
      createProblem(`queue ${upstream}`, "bad", `The queue of ${upstream} is ${depth < capacity ? "nearly " : ""}full: ${formatInteger(depth)} of ${formatInteger(capacity)}.`)),
    ...zones.filter((zone) => zone.needs_realip).map(({ name }) =>
      createProblem(`realip ${name}`, "bad", `Zone ${name} refuses the address of a proxy, whose clients share one limit. Configure the realip module.`, name)),
  ];
  const retentionText = `in the last ${PROBLEM_RETENTION_MS / 1000} s`;
  const refusalProblems = rankZonesByRate(zones, (zone) => sumCounter(zone, "rejected")).map(({ name, rate, count }) =>
    createProblem(`refuses ${name}`, "warn", `Zone ${name} ${rate ? `refuses ${formatRate(rate)}` : `refused ${formatInteger(count)} ${retentionText}`}.`, name));
  const evictionProblems = rankZonesByRate(zones, (zone) => zone.live_evictions).map(({ name, count }) =>
    createProblem(`evicts ${name}`, "warn", `Zone ${name} is full, and evicted ${formatCount(count, "key")} ${retentionText}.`, name));
  const problems = [...criticalProblems, ...refusalProblems, ...evictionProblems];
  renderChildren(queryElement("#problems", HTMLElement), problems.length ? problems : [createProblem("none", "good", "None.")]);
  return { severity: criticalProblems.length ? "bad" : problems.length ? "warn" : "good", count: problems.length };
};
