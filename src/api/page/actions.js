// Confirms and performs a write to one key.

/** @type {Record<Action, [button: string, question: string]>} */
const ACTIONS = {
  lookup: ["Look up", ""],
  ban: ["Ban", "Ban"],
  override: ["Override", "Override the limit of"],
  credit: ["Credit", "Add to the allowance of"],
  reset: ["Reset", "Erase the usage of"],
  unban: ["Lift", "Lift the ban of"],
  "end-override": ["End", "End the override of"],
};

/** @type {(action: Action, zone?: Zone) => boolean} */
const isActionAvailable = (action, zone) => {
  if (action === "lookup") return true;
  const isSupported = action === "credit" ? !!zone?.period : action !== "reset" || zone?.kind !== "concurrency";
  return isSupported && snapshots.at(-1)?.writes === "allowed";
};

/** @type {(action: Action, zone?: Zone) => string} */
const describeConsequence = (action, zone) => {
  if (action === "reset") return `${zone?.period ? "It will be missing from this period's export. To give the key more, use Credit. " : ""}This cannot be undone.`;
  if (action === "unban" && !zone?.period && zone?.kind !== "concurrency") return "This also erases its usage.";
  if (action === "credit") return "A credit lasts until the key's period ends, and cannot be removed.";
  return "";
};

/** @type {(action: Action, response: any) => string} */
const describeWrite = (action, { cleared, lifted, ended, added }) => {
  const clearedText = `Erased a usage of ${formatInteger(cleared)}.`;
  switch (action) {
    case "ban": return "Banned.";
    case "override": return "The override is set.";
    case "end-override": return ended ? "The override has ended." : "It had no override.";
    case "credit": return added ? `Added a credit of ${formatInteger(added)}.` : "The earlier attempt had added this credit.";
    case "unban": return `${lifted ? "The ban is lifted." : "It had no ban."} ${cleared ? clearedText : ""}`;
    default: return cleared ? clearedText : "There was no usage to erase.";
  }
};

/** @type {Map<string, string>} The idempotency key of each credit whose outcome is unknown, for its retry. */
const idempotencyKeys = new Map();

/** @type {(query: object) => Promise<any>} */
const sendCredit = async (query) => {
  const queryText = JSON.stringify(query);
  const key = idempotencyKeys.get(queryText) ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  idempotencyKeys.set(queryText, key);
  const response = await callApi({ ...query, idempotency_key: key });
  idempotencyKeys.delete(queryText);
  return response;
};

/** @type {(action: Action, subject: Subject, details: object) => Promise<void>} */
const performWrite = async (action, subject, details) => {
  const parameters = takeParameters(subject);
  const startedWatch = watchKey(subject, parameters, ["plain", "Sending the change."]);
  const query = { ...(action === "end-override" ? { action: "override", limit: null } : { action, ...details }), zone: subject.zone, ...subject.selector };
  /** @type {Message} */
  let result;
  try {
    const response = await (action === "credit" ? sendCredit(query) : callApi(query));
    result = response.pending ? ["warn", "Applied on this node. The other nodes follow when Redis is back."] : ["plain", describeWrite(action, response)];
  } catch (error) {
    result = error instanceof ApiError
      ? ["bad", `Nothing was changed: ${getErrorMessage(error)}.`]
      : ["warn", `Outcome unknown: ${getErrorMessage(error)}. Check the key's state before you repeat it.`];
  }
  if (watch === startedWatch) watchKey(subject, parameters, result);
  refreshLists();
  invalidateCustomers();
};

const dialog = queryElement("#confirm", HTMLDialogElement);

/** @type {(action: Action, subject: Subject) => void} Confirms the key by name, because rows may reorder before a click. */
const confirmWrite = (action, subject) => {
  const [limit, amount, time] = ["#limit", "#amount", "#for"].map((selector) => queryElement(selector, HTMLInputElement));
  const zone = findZone(subject.zone);
  [limit.value, limit.disabled] = ["", action !== "override"];
  [amount.value, amount.disabled] = ["", action !== "credit"];
  [time.value, time.disabled] = [action === "ban" ? "10m" : "1d", action !== "ban" && action !== "override"];
  const [button, question] = ACTIONS[action];
  renderChildren(queryElement("#question", HTMLElement), [`${question} `, ...describeSubject(subject), "?"]);
  renderChildren(queryElement("#consequence", HTMLElement), [describeConsequence(action, zone)].filter(Boolean));
  renderChildren(queryElement("#limit-label", HTMLElement), [`New limit ${zone ? formatLimitUnit(zone) : ""}`]);
  renderChildren(queryElement("#proceed", HTMLElement), [button]);
  dialog.onsubmit = (event) => {
    event.preventDefault();
    dialog.onsubmit = null;
    dialog.close();
    revealKeyState();
    const readNumber = (/** @type {HTMLInputElement} */ field) => (field.disabled ? undefined : Number(field.value));
    performWrite(action, subject, { limit: readNumber(limit), amount: readNumber(amount), for: time.disabled ? undefined : time.value.trim() });
  };
  dialog.showModal();
  // A repeated Enter must not erase usage.
  if (action === "reset") queryElement("#cancel", HTMLElement).focus();
};

const revealKeyState = () => queryElement("#lookup", HTMLElement).scrollIntoView({ block: "nearest" });

/** @type {(action: Action, subject: Subject) => void} */
const startAction = (action, subject) => {
  if (action !== "lookup") return confirmWrite(action, subject);
  watchKey(subject, takeParameters(subject));
  revealKeyState();
};

queryElement("#cancel", HTMLElement).addEventListener("click", () => dialog.close());

// Ignore the second click of a double click, which may hit an element that the first one rendered.
document.addEventListener("click", (event) => {
  if (event.detail < 2 || !(event.target instanceof Element) || !event.target.matches("dialog button, [data-action]")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });
