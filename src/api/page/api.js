// API requests and their bearer token. The token is kept only in memory.

const REQUEST_TIMEOUT_MS = 10_000;

let token = "";
let wasTokenRejected = false;

/** A definitive rejection by the module. After any other error, a write may have been applied. */
class ApiError extends Error {}

/** @type {(purpose: string) => void} An empty `purpose` hides the form. */
const promptForToken = (purpose) => {
  queryElement("#sign-in", HTMLElement).hidden = !purpose;
  renderChildren(queryElement("#token-reason", HTMLElement), [`${wasTokenRejected ? "That token is wrong. " : ""}Enter the token to ${purpose}.`]);
};

/** @type {(query?: object) => Promise<any>} Without `query`, fetches a snapshot. */
const callApi = async (query) => {
  // fetch rejects a relative URL if the page's URL contains credentials.
  const url = `${location.origin}${location.pathname}?format=json`;
  const headers = new Headers(query ? { "Content-Type": "application/json" } : {});
  const sentToken = token;
  // A header's value is a string of bytes.
  if (sentToken) headers.set("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(sentToken))}`);
  const [method, signal] = [query ? "POST" : "GET", AbortSignal.timeout(REQUEST_TIMEOUT_MS)];
  const response = await fetch(url, { method, headers, body: JSON.stringify(query), cache: "no-store", signal }).catch(() => {
    throw new Error(`no answer from ${location.host}. Check that nginx is running, and your network or tunnel`);
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  if (response.status === 401 && body?.error && sentToken === token) {
    [token, wasTokenRejected] = ["", wasTokenRejected || !!sentToken];
    promptForToken("use this page");
  }
  const message = body?.error ?? `status ${response.status}`;
  throw body?.error && response.status !== 503 ? new ApiError(message) : new Error(message);
};

/** @type {(error: unknown) => string} */
const getErrorMessage = (error) => (error instanceof Error ? error.message : String(error));

/** @type {(snapshot: Snapshot) => void} */
const showTokenState = ({ writes }) => promptForToken(writes === "needs_token" ? "change a key" : "");

queryElement("#sign-in", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  const field = queryElement("#token", HTMLInputElement);
  [token, wasTokenRejected, field.value] = [field.value.trim(), false, ""];
  renderChildren(queryElement("#token-reason", HTMLElement), ["Checking the token."]);
});
