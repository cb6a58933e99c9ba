// Shows the state of one key as the API reports it, and refreshes it every second.

/** @type {Record<string, string>} */
const REFUSAL_REASONS = {
  over_limit: "it is over its limit",
  over_override: "it is over the limit of its override",
  banned: "it is banned",
  exceeds_limit: "a request costs more than its whole limit",
  fallback_share: "Redis is down, and this node has admitted its share of the limit",
  backoff: "the backend has asked for a pause",
};

/** @type {Record<string, string>} */
const PARAMETER_NAMES = { plan: "plan", burst: "burst", anchor: "period's first day", cost: "request's cost", overage: "overage" };

/** @type {Watch | undefined} */
let watch;

/** @type {(subject: Subject) => Content[]} */
const describeSubject = ({ name, zone }) => [createElement("bdi", {}, name), ` in ${zone}`];

/** @type {(source: string) => string} */
const describeScope = (source) => ({ redis: "across the fleet", fallback: "on this node, while Redis is down" })[source] ?? "on this node";

/** @type {(prefix: string, remainingMs: number | null | undefined) => Content[]} */
const renderCountdown = (prefix, remainingMs) =>
  remainingMs ? [prefix, createElement("span", { role: "timer" }, formatRemainingTime(remainingMs)), "."] : [];

/** @type {(lookup: Lookup) => [Severity, ...Content[]]} */
const describeNextRequest = ({ passes, reason, retry_ms, unknown, used, source, dry_runs }) => {
  if (passes === null) {
    const names = new Intl.ListFormat("en").format(unknown.map((name) => PARAMETER_NAMES[name] ?? name));
    return ["warn", `enter its ${names} below to see whether its next request would pass.`];
  }
  // Not a success state: a misspelled key also passes, and other nodes may refuse the key.
  if (passes) return [!used ? "plain" : source === "fallback" ? "warn" : "good", "its next request would pass."];
  const reasonText = REFUSAL_REASONS[reason ?? ""] ?? reason;
  if (dry_runs === "all") return ["info", `this dry run would refuse its next request, because ${reasonText}.`];
  return ["bad", `its next request would be refused, because ${reasonText}.`, ...renderCountdown(" It can retry in ", retry_ms)];
};

/** @type {(lookup: Lookup) => Content[]} */
const describeUsage = ({ used, limit, remaining, reset_ms, credit, unknown, ban, override, pending }) => {
  const isLimitKnown = unknown.every((name) => name === "cost" || name === "overage");
  const limitText = limit === null ? " used, with no limit."
    : isLimitKnown ? ` of ${formatInteger(limit)} used, ${formatInteger(remaining ?? 0)} left.`
    : " used.";
  return [
    formatInteger(used) + limitText,
    credit ? ` Its credit is ${formatInteger(credit)}.` : "",
    ...(used ? renderCountdown(" More is free in ", isLimitKnown ? reset_ms : 0) : [" Nothing is counted: check the spelling if you expected usage."]),
    ...renderCountdown(" It is banned for another ", ban?.expires_ms),
    ...renderCountdown(` An override sets its limit to ${formatInteger(override?.limit ?? 0)} for another `, override?.expires_ms),
    pending ? " A change is pending until Redis is back." : "",
  ];
};

/** @type {(watch: Watch) => [Severity, Content[], Content[]]} Returns the severity, the summary and the details. */
const describeWatch = ({ subject, lookup, receivedAt, error }) => {
  if (!findZone(subject.zone)) return ["bad", [`Zone ${subject.zone} is gone.`], []];
  if (error) return ["bad", [...describeSubject(subject), `: the lookup failed: ${error}.`], []];
  if (!lookup || performance.now() - receivedAt > STALE_AFTER_MS) return ["plain", [...describeSubject(subject), ": waiting for an answer."], []];
  const [severity, ...nextRequest] = describeNextRequest(lookup);
  return [severity, [...describeSubject(subject), `, ${describeScope(lookup.source)}: `, ...nextRequest], describeUsage(lookup)];
};

const showKeyState = () => {
  const output = queryElement("#answer", HTMLElement);
  const [severity, summary, details] = watch ? describeWatch(watch) : ["plain", [], []];
  const [writeSeverity, writeText] = watch?.writeResult ?? ["plain", ""];
  output.className = severity;
  renderChildren(output, [
    createElement("span", { class: `summary ${writeSeverity}`, "data-key": "write" }, writeText),
    createElement("span", { class: "summary", "data-key": "summary" }, ...summary),
    createElement("span", { "data-key": "details" }, ...details),
  ]);
  showParameterFields();
};

const refreshKeyState = async () => {
  // A new lookup or write replaces `watch`, so a late response updates only the discarded object.
  const refreshedWatch = watch;
  if (!refreshedWatch || refreshedWatch.isRefreshing) return;
  const { subject, parameters } = refreshedWatch;
  refreshedWatch.isRefreshing = true;
  try {
    const lookup = await callApi({ action: "lookup", zone: subject.zone, ...subject.selector, ...parameters });
    Object.assign(refreshedWatch, { lookup, receivedAt: performance.now(), error: undefined });
  } catch (error) {
    refreshedWatch.error = getErrorMessage(error);
  }
  refreshedWatch.isRefreshing = false;
  showKeyState();
};

/** @type {(subject: Subject, parameters: object, writeResult?: Message) => Watch} */
const watchKey = (subject, parameters, writeResult) => {
  const newWatch = (watch = { subject, parameters, writeResult, receivedAt: 0 });
  showKeyState();
  refreshKeyState();
  return newWatch;
};
