// Polls the node, and shows whether the displayed data is current.

/** @type {{receivedAt: number, time: string, severity: Severity, count: number} | undefined} */
let lastUpdate;
let lastError = "";

const showConnection = () => {
  const isStale = !lastUpdate || performance.now() - lastUpdate.receivedAt > STALE_AFTER_MS || !!lastError;
  const cause = lastError || "no answer yet";
  const [severity, text] =
    !lastUpdate ? (lastError ? ["bad", `no data: ${cause}`] : ["plain", "connecting"])
    : isStale ? ["bad", `out of date since ${lastUpdate.time}: ${cause}`]
    : [lastUpdate.severity, lastUpdate.count ? `live, ${formatCount(lastUpdate.count, "problem")}` : "live"];
  const state = queryElement("#connection", HTMLElement);
  state.className = `state ${severity}`;
  if (state.textContent !== text) state.textContent = text;
  document.body.classList.toggle("stale", isStale);
};

const refreshSnapshot = async () => {
  try {
    const sentToken = token;
    /** @type {Snapshot} */
    const snapshot = await callApi();
    storeSnapshot(snapshot);
    [lastUpdate, lastError] = [{ receivedAt: performance.now(), time: new Date().toLocaleTimeString("en-GB"), ...showProblems(snapshot) }, ""];
    renderChildren(queryElement("#version", HTMLElement), [`${snapshot.version} at ${location.host}`]);
    if (sentToken === token) showTokenState(snapshot);
    showForm();
    showCards();
  } catch (error) {
    lastError = getErrorMessage(error);
  }
  showConnection();
};

/** @type {(refresh: () => Promise<void>) => Promise<void>} */
const repeatRefresh = async (refresh) => {
  await refresh();
  setTimeout(repeatRefresh, POLL_INTERVAL_MS, refresh);
};

setInterval(() => {
  showConnection();
  showKeyState();
}, 250);
[refreshSnapshot, refreshLists, refreshKeyState, refreshCustomers].forEach(repeatRefresh);
