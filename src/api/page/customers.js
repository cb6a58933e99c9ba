// Lists a billing zone's keys by the share of their allowance that they have used.

const MAX_LISTED_CUSTOMER_COUNT = 100;
/** The pause after a scan is this many times its duration, so that a large zone is read rarely. */
const SCAN_PAUSE_FACTOR = 20;

const periodField = queryElement("#period", HTMLSelectElement);
const customerSearchField = queryElement("#customer-search", HTMLInputElement);

/** @type {{queryText: string, rows: UsageRow[], note: string, nextScanAt: number}} */
let customers = { queryText: "", rows: [], note: "", nextScanAt: 0 };

/** @type {(query: object) => AsyncGenerator<UsageRow[]>} */
const fetchUsagePages = async function* (query) {
  for (let cursor; cursor !== null; ) {
    /** @type {{rows: UsageRow[], next: string | null}} */
    const page = await callApi({ action: "usage", ...query, cursor });
    cursor = page.next;
    yield page.rows;
  }
};

/** @type {(rows: UsageRow[]) => UsageRow[]} Redis's SCAN can return a key on several pages. */
const deduplicateRows = (rows) => [...new Map(rows.map((row) => [row.id, row])).values()];

/** @type {(row: UsageRow) => number} -1 without a limit. */
const computeUsedShare = ({ used, limit, credit }) => (limit === null ? -1 : used / Math.max(1, limit + credit));

/** @type {(row: UsageRow) => Content[]} */
const describeCustomer = (row) => {
  const [{ used, limit, credit, overage, end }, share] = [row, computeUsedShare(row)];
  const usageText = limit === null ? ` ${formatInteger(used)} used`
    : ` ${formatInteger(used)} of ${formatInteger(limit)}${credit ? ` + ${formatInteger(credit)} credit` : ""}${overage ? `, ${formatInteger(overage)} overage` : ""}`;
  const severity = share >= 1 ? "bad" : share >= 0.8 ? "warn" : "info";
  return [
    createElement("span", { class: severity },
      createElement("span", {}, createElement("b", {}, limit === null ? "" : `${formatInteger(Math.floor(100 * share + 1e-9))}%`), usageText),
      createElement("small", { class: "note" }, `until ${formatDate(end)}`)),
    createElement("progress", { class: severity, value: Math.max(0, share), "aria-hidden": "true" }),
  ];
};

const showCustomers = () => {
  queryElement("#billing", HTMLElement).hidden = !findZone(lists.zone)?.period;
  /** @type {Action[]} */
  const actions = periodField.value === "current" ? ["lookup", "credit"] : [];
  renderChildren(queryElement("#billing-title", HTMLElement), [`Customers of ${lists.zone}`]);
  renderChildren(queryElement("#customers", HTMLElement), [
    ...renderRows("customers", customers.rows, (row) => renderRow(row, describeCustomer(row), actions)),
    createElement("p", { class: "note" }, customers.note),
  ]);
};

/** @type {(query: object, scan: typeof customers) => Promise<void>} Stops when `scan` is replaced. */
const scanCustomers = async (query, scan) => {
  const [startedAt, isFirstScan] = [performance.now(), !scan.note];
  /** @type {UsageRow[]} */
  let rows = [];
  let rowCount = 0;
  scan.nextScanAt = Infinity;
  try {
    for await (const page of fetchUsagePages(query)) {
      if (scan !== customers) return;
      rowCount += page.length;
      rows = deduplicateRows([...rows, ...page])
        .sort((left, right) => computeUsedShare(right) - computeUsedShare(left) || right.used - left.used)
        .slice(0, MAX_LISTED_CUSTOMER_COUNT);
      if (isFirstScan) Object.assign(scan, { rows, note: `Read ${formatCount(rowCount, "customer")} so far.` });
      showCustomers();
    }
    const listedText = rowCount > rows.length ? `The ${rows.length} with the largest share of ` : "";
    Object.assign(scan, { rows, note: `${listedText}${formatCount(rowCount, "customer")}, as of ${new Date().toLocaleTimeString("en-GB")}.` });
  } catch (error) {
    Object.assign(scan, { rows: [], note: `The list is unavailable: ${getErrorMessage(error)}.` });
  }
  scan.nextScanAt = performance.now() + SCAN_PAUSE_FACTOR * (performance.now() - startedAt);
  showCustomers();
};

const refreshCustomers = async () => {
  const query = { zone: lists.zone, period: periodField.value, search: customerSearchField.value };
  const queryText = JSON.stringify(query);
  if (queryText !== customers.queryText) customers = { queryText, rows: [], note: "", nextScanAt: 0 };
  if (findZone(lists.zone)?.period && performance.now() >= customers.nextScanAt) scanCustomers(query, customers);
  showCustomers();
};

const invalidateCustomers = () => {
  customers = { ...customers, nextScanAt: 0 };
  refreshCustomers();
};

let isDownloading = false;

/** Saves every row of the period, whatever the search. */
const downloadCustomers = async () => {
  const [zone, period] = [lists.zone, periodField.value];
  const showState = (/** @type {string} */ text) => renderChildren(queryElement("#download-state", HTMLElement), [text]);
  /** @type {UsageRow[]} */
  const fetchedRows = [];
  isDownloading = true;
  try {
    for await (const page of fetchUsagePages({ zone, period })) showState(`Read ${formatCount(fetchedRows.push(...page), "row")} so far.`);
    const getSortKey = (/** @type {UsageRow} */ { label, id }) => `${label ?? ""}\0${id}`;
    const rows = deduplicateRows(fetchedRows).sort((left, right) => (getSortKey(left) < getSortKey(right) ? -1 : 1));
    const fileName = `${zone}-${period}-${new Date().toISOString().slice(0, 10)}.csv`;
    saveCsv(fileName, rows);
    showState(`Saved ${formatCount(rows.length, "row")} as ${fileName}.`);
  } catch (error) {
    showState(`Nothing was saved: ${getErrorMessage(error)}.`);
  }
  isDownloading = false;
};

periodField.addEventListener("change", refreshCustomers);
customerSearchField.addEventListener("input", refreshCustomers);
queryElement("#download", HTMLElement).addEventListener("click", ({ detail }) => isDownloading || detail > 1 || downloadCustomers());
