// Renders a list of keys with a button for each action, and handles clicks on those buttons.

/** The number of rows that a list shows until the user expands it. */
const COLLAPSED_ROW_COUNT = 5;

/** @type {Set<string>} */
const expandedLists = new Set();

/** @type {(row: NamedKey, detail: Content[], actions: Action[]) => Element} */
const renderRow = ({ id, label }, detail, actions) => {
  // Labels are client input, so a prefix of the ID is always shown too.
  const name = label || `id ${id}`;
  const buttons = actions.filter((action) => isActionAvailable(action, findZone(lists.zone))).map((action) =>
    createElement("button", { class: "quiet", "data-key": action, "data-action": action, "aria-label": `${ACTIONS[action][0]} ${name}` }, ACTIONS[action][0]));
  return createElement("li", { class: "row", "data-key": id, "data-name": name },
    createElement("span", { class: "name" }, createElement("bdi", {}, name), createElement("small", { class: "note", title: id }, label ? ` ${id.slice(0, 8)}` : "")),
    createElement("span", { class: "detail" }, ...detail),
    createElement("span", { class: "buttons" }, ...buttons));
};

/** @type {<T>(listName: string, rows: T[], render: (row: T) => Element) => Element[]} */
const renderRows = (listName, rows, render) => {
  if (!rows.length) return [createElement("p", { class: "note", "data-key": "empty" }, "None.")];
  const isExpanded = expandedLists.has(listName);
  const toggle = createElement("button", { class: "quiet", "data-expand": listName }, isExpanded ? "Show fewer" : `Show ${rows.length - COLLAPSED_ROW_COUNT} more`);
  return [
    createElement("ol", { "data-key": lists.zone }, ...rows.slice(0, isExpanded ? undefined : COLLAPSED_ROW_COUNT).map(render)),
    ...(rows.length > COLLAPSED_ROW_COUNT ? [toggle] : []),
  ];
};

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  const [{ action, expand }, row] = [target.dataset, target.closest("li")?.dataset];
  if (expand) {
    if (!expandedLists.delete(expand)) expandedLists.add(expand);
    showLists();
    showCustomers();
  } else if (action && row?.key && row.name) {
    startAction(/** @type {Action} */ (action), { zone: lists.zone, name: row.name, selector: { id: row.key } });
  }
});
