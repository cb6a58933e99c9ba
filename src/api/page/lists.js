// Renders the selected zone's top keys, bans and overrides.

const PAGE_SIZE = 20;

/** @type {{zone: string, cursor?: string, data?: TopKeys & BanPage, error?: string}} */
let lists = { zone: "" };

const banSearchField = queryElement("#ban-search", HTMLInputElement);

/** @type {(row: KeyRow) => Content[]} */
const describeRow = ({ per_second, banned, expires_ms, limit, automatic }) => {
  if (expires_ms === undefined) return [...(banned ? [createElement("span", { class: "tag bad" }, "banned"), " "] : []), formatRate(per_second ?? 0)];
  return [`${limit === undefined ? (automatic ? "automatic" : "manual") : `limit ${formatInteger(limit)}`}, ${formatRemainingTime(expires_ms)} left`];
};

/** @type {(id: string, title: Content[], rows: KeyRow[], actions: Action[]) => Element} */
const renderList = (id, title, rows, actions) =>
  createElement("section", { id, "data-key": id, tabindex: -1 },
    createElement("h3", {}, ...title),
    ...renderRows(id, rows, (row) => renderRow(row, describeRow(row), actions)));

const showLists = () => {
  const { data, cursor, error } = lists;
  const parts = error ? [createElement("p", { class: "note" }, `The lists are out of date: ${error}.`)] : [];
  if (data) {
    /** @type {Action[]} */
    const actions = ["lookup", "ban", "override", "reset"];
    const windowNote = () => createElement("small", { class: "note" }, " on this node, in the last 8 to 12 s");
    const dryRunText = { all: "dry run: they passed", some: "includes dry runs", none: "" }[data.dry_runs];
    const dryRunTag = dryRunText ? [" ", createElement("span", { class: "tag info" }, dryRunText)] : [];
    parts.push(
      renderList("refused", ["Most refused", windowNote(), ...dryRunTag], data.refused, actions),
      renderList("admitted", ["Most admitted", windowNote()], data.admitted, actions),
      renderList("bans", [`Bans: ${formatInteger(data.total_bans)}`], data.bans, ["lookup", "unban"]),
      renderList("overrides", [`Overrides: ${formatInteger(data.total_overrides)}`], data.overrides, ["lookup", "end-override"]),
      createElement("div", { class: "buttons", tabindex: -1 },
        ...(cursor ? [createElement("button", { id: "first-page", class: "quiet", "data-key": "first", "data-cursor": "" }, "First page")] : []),
        ...(data.next ? [createElement("button", { id: "next-page", class: "quiet", "data-key": "next", "data-cursor": data.next }, "Next page")] : [])),
    );
  }
  renderChildren(queryElement("#lists-title", HTMLElement), [`Keys of ${lists.zone}`]);
  renderChildren(queryElement("#lists", HTMLElement), parts);
};

/** @type {(zone: string, cursor?: string) => Promise<BanPage>} A page of a search can be empty, so it skips those. */
const fetchBanPage = async (zone, cursor) => {
  /** @type {BanPage} */
  const page = await callApi({ action: "bans", zone, cursor, page_size: PAGE_SIZE, search: banSearchField.value });
  return page.next && page.bans.length + page.overrides.length === 0 ? fetchBanPage(zone, page.next) : page;
};

const refreshLists = async () => {
  // A change of zone or page replaces `lists`, so a late response updates only the discarded
  // object.
  const requestedLists = lists;
  const { zone, cursor } = requestedLists;
  try {
    const responses = findZone(zone) && (await Promise.all([callApi({ action: "top", zone }), fetchBanPage(zone, cursor)]));
    [requestedLists.data, requestedLists.error] = [responses && Object.assign({}, ...responses), undefined];
  } catch (error) {
    requestedLists.error = getErrorMessage(error);
  }
  showLists();
};

/** @type {(zone: string) => void} */
const selectListZone = (zone) => {
  lists = { zone };
  expandedLists.clear();
  showLists();
  refreshLists();
};

/** @type {(cursor?: string) => void} */
const selectBanPage = (cursor) => {
  lists = { ...lists, cursor };
  expandedLists.add("bans").add("overrides");
  refreshLists();
};

banSearchField.addEventListener("input", () => selectBanPage());

queryElement("#lists", HTMLElement).addEventListener("click", ({ target }) => {
  if (target instanceof HTMLElement && target.dataset.cursor !== undefined) selectBanPage(target.dataset.cursor || undefined);
});
