// Talks to the server, and keeps the maintainer's token.

export const BASE = new URL("..", import.meta.url);
const APP = new URL("../..", BASE);
const TOKEN_KEY = `gpu-dash-token:${BASE.pathname}`;
const TIMEOUT_MS = 15000;

export class Server {
  #token = "";

  // `tabId` tells the dashboards apart, if the app has several.
  constructor(tabId) {
    this.tabId = tabId;
    try {
      this.#token = sessionStorage.getItem(TOKEN_KEY) ?? "";
    } catch {
      // A browser may block storage inside an iframe. The token then lasts only until the page is closed.
    }
  }

  setToken(token) {
    this.#token = token;
    try {
      sessionStorage.setItem(TOKEN_KEY, token);
    } catch {
      // As above.
    }
  }

  // Takes the token from a maintainer's link, and removes it from the address bar. It comes in the fragment,
  // which browsers never send to a server. Returns whether the address asks for the dashboard.
  readLink() {
    const fragment = new URLSearchParams(location.hash.slice(1));
    if (fragment.get("gpu-dash-token")) this.setToken(fragment.get("gpu-dash-token"));
    else if (!fragment.has("gpu-dash")) return false;
    history.replaceState(history.state, "", location.pathname + location.search);
    return true;
  }

  // Runs a named action, and returns its answer. A refusal is an answer too. Anything else throws.
  async ask(action, body, headers = {}) {
    const address = new URL(`actions/${action}`, BASE);
    if (this.tabId) address.searchParams.set("tab", this.tabId);
    const response = await fetch(address, {
      method: "POST",
      headers: { ...headers, "Content-Type": "application/json" },
      body: JSON.stringify({ ...body, token: this.#token }),
      signal: AbortSignal.timeout(TIMEOUT_MS),
    }).catch(() => {
      throw new Error("The app is not answering.");
    });
    if (response.status === 401) throw new Error("The app asks you to log in again.");
    const answer = await response.json().catch(() => ({}));
    if (!answer.role) throw new Error(`The app answered with status ${response.status}.`);
    return { ...answer, isRefused: response.status === 403 };
  }

  // A new browser tab has storage of its own, so it gets the token as a maintainer's link would give it.
  openInNewTab(address) {
    const fragment = this.#token && `#${new URLSearchParams({ "gpu-dash-token": this.#token })}`;
    window.open(address + fragment, "_blank", "noopener");
  }

  // Goes to one of Gradio's sign-in routes, which then comes back to the dashboard.
  leaveFor(route) {
    const address = new URL(route, APP);
    address.searchParams.set("_target_url", `${location.pathname}${location.search}#gpu-dash`);
    window.parent?.postMessage({ type: "SET_SCROLLING", enabled: true }, "*"); // As Gradio's own button does.
    location.assign(address);
  }
}
