// The form that selects a zone and a key, and supplies the key's plan, anchor, burst and cost.

const ID_PATTERN = /^([0-9a-f]{16}){1,2}$/i;

const form = queryElement("#lookup", HTMLFormElement);
const zoneField = queryElement("#zone", HTMLSelectElement);
const keyField = queryElement("#key", HTMLInputElement);
const parameterFields = Array.from(queryElement("#parameters", HTMLElement).querySelectorAll("input"));

/** @type {Subject | undefined} The key in the form, until the user edits it. */
let formSubject;
/** True from an edit of a parameter until the next action. */
let hasEditedParameters = false;

/** @type {(zone: string) => Element} */
const createKeysButton = (zone) => createElement("button", { class: "quiet", "data-zone": zone, "aria-label": `Show the keys of ${zone}` }, "Show keys");

const showParameterFields = () => {
  const zone = findZone(lists.zone);
  // A billing zone stores each key's plan.
  const names = [...(zone?.has_plans && !zone.period ? ["plan"] : []), ...(watch?.lookup?.unknown ?? [])];
  for (const field of parameterFields) {
    const isShown = names.includes(field.dataset.parameter ?? "") || !!field.value || field === document.activeElement;
    /** @type {HTMLElement} */ (field.closest("label")).hidden = field.disabled = !isShown;
  }
  const example = zone?.kind === "rate" ? ", or a rate such as 2r/m" : "";
  renderChildren(queryElement("#plan-unit", HTMLElement), [zone ? formatLimitUnit(zone) + example : ""]);
};

const showForm = () => {
  const names = snapshots.at(-1)?.zones.map(({ name }) => name) ?? [];
  if (!lists.zone && names.length) selectListZone(names[0]);
  const zone = findZone(lists.zone);
  // A zone that a reload removed stays selected, so that no action is sent to a different zone.
  const options = [...(zone || !lists.zone ? [] : [[lists.zone, `${lists.zone} (gone)`]]), ...names.map((name) => [name, name])];
  renderChildren(zoneField, options.map(([value, text]) => createElement("option", { value, "data-key": value }, text)));
  if (zoneField.value !== lists.zone) zoneField.value = lists.zone;
  keyField.placeholder = /^\$\{?(origin_limit|(binary_)?remote)_addr\}?$/.test(zone?.key ?? "") ? "an IP address" : zone?.key ?? "";
  for (const button of Array.from(form.querySelectorAll("button"))) {
    button.hidden = !isActionAvailable(/** @type {Action} */ (button.dataset.action ?? "lookup"), zone);
  }
  showKeyState();
};

const clearParameters = () => parameterFields.forEach((field) => (field.value = ""));

/** @type {(zone: string) => void} */
const selectZone = (zone) => {
  // An id is valid in one zone only.
  if (formSubject && "id" in formSubject.selector) keyField.value = "";
  watch = formSubject = undefined;
  clearParameters();
  selectListZone(zone);
  showForm();
  refreshCustomers();
};

/**
 * Puts `subject` in the form, and returns the parameters for its lookup. Those that were entered for
 * another key are cleared.
 * @type {(subject: Subject) => object}
 */
const takeParameters = (subject) => {
  if ("id" in subject.selector && subject !== formSubject) {
    if (!hasEditedParameters && subject.selector.id !== watch?.lookup?.id) clearParameters();
    keyField.value = subject.selector.id;
  }
  [formSubject, hasEditedParameters] = [subject, false];
  const entries = parameterFields.map(({ id, value }) => [id, value.trim()]).filter(([, text]) => text);
  return Object.fromEntries(entries.map(([name, text]) => [name, /^[\d.e+]+$/.test(text) ? Math.floor(Number(text)) : text]));
};

/** @type {() => Promise<Subject>} A key can have the form of an id, so the text is an id only if the zone knows that id. */
const resolveFormSubject = async () => {
  const [zone, text] = [lists.zone, keyField.value.trim()];
  /** @type {Lookup | undefined} */
  const lookup = ID_PATTERN.test(text) ? await callApi({ action: "lookup", zone, id: text }).catch(() => undefined) : undefined;
  const isKnownId = lookup && (lookup.used || lookup.label || lookup.ban || lookup.override);
  return isKnownId ? { zone, name: lookup.label ?? `id ${text}`, selector: { id: text } } : { zone, name: `"${text}"`, selector: { key: text } };
};

/** @type {(action: Action) => Promise<void>} */
const startFormAction = async (action) => {
  const text = keyField.value;
  const subject = formSubject ?? (await resolveFormSubject());
  if (text === keyField.value && subject.zone === lists.zone) startAction(action, (formSubject = subject));
};

zoneField.addEventListener("change", () => selectZone(zoneField.value));

keyField.addEventListener("input", () => {
  if (formSubject) clearParameters();
  watch = formSubject = undefined;
  showKeyState();
});

parameterFields.forEach((field) => field.addEventListener("input", () => (hasEditedParameters = true)));

form.addEventListener("submit", (event) => {
  event.preventDefault();
  startFormAction("lookup");
});

form.addEventListener("click", ({ target }) => {
  const action = /** @type {Action | undefined} */ (target instanceof HTMLElement ? target.dataset.action : undefined);
  if (action && keyField.reportValidity()) startFormAction(action);
});

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLElement) || target.dataset.zone === undefined) return;
  selectZone(target.dataset.zone);
  zoneField.focus();
});
