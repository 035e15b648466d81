// The dashboard in either frame: it asks the server for the chosen page, shows it, and keeps it fresh.
// It lives in a shadow root, which the app's CSS cannot reach. The theme's variables are still inherited.

import "./charts/element.js";
import { listen } from "./controls.js";
import { showHtml } from "./dom.js";
import { BASE } from "./server.js";
import { showTimes } from "./times.js";

const POLL_MS = 1000;
const STALE_MS = 5000;
const HOLD_MS = 3000;
const STYLES = ["base", "controls", "tables", "panels", "charts", "profiles", "deploys"];
const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

export class Dashboard {
  #host;
  #options;
  #parts = new Map(); // The HTML and the version of each part that the server has sent, by name.
  #requests = 0;
  #isWaiting = false;
  #pollAt = 0;
  #answeredAt = null;
  #problem = null;
  #isNewQuery = true;
  #hasTyped = false; // Whether a control has been edited since the query was chosen.
  #holdUntil = 0;

  constructor(host, server, options) {
    this.#host = host;
    this.#options = options;
    this.server = server;
    this.query = new URLSearchParams(options.query);
    this.#build();
  }

  // Goes to another query, as a new entry in the browser's history if the frame keeps one.
  navigate(query) {
    this.#options.onNavigate(query);
    this.show(query);
  }

  // Goes to the first page of results for the current query, with some values changed.
  select(changes) {
    const query = new URLSearchParams(this.query);
    for (const [key, value] of Object.entries({ after: "", earlier: "", ...changes })) {
      if (value === "") query.delete(key);
      else query.set(key, value);
    }
    this.navigate(query);
  }

  show(query) {
    this.query = new URLSearchParams(query);
    this.#isNewQuery = true;
    this.#hasTyped = false;
    this.#holdUntil = 0;
    this.say("");
    this.refresh();
  }

  async refresh() {
    if (!this.root) return;
    const number = ++this.#requests;
    this.#isWaiting = true;
    this.#pollAt = Date.now() + POLL_MS;
    this.root.classList.toggle("loading", this.#isNewQuery);
    const have = Object.fromEntries([...this.#parts].map(([name, part]) => [name, part.version]));
    const answer = await this.server
      .ask("view", { query: `${this.query}`, zone: ZONE, have })
      .catch((error) => error);
    if (number !== this.#requests) return; // A newer request has been sent.
    this.#isWaiting = false;
    this.#problem = answer instanceof Error ? answer.message : null;
    if (!this.#problem) this.#showAnswer(answer);
    this.root.classList.remove("loading");
    this.#showStaleness();
  }

  // Shows a short message below the controls, or hides it if `text` is empty.
  say(text) {
    const notice = this.root?.querySelector(".notice");
    if (notice) Object.assign(notice, { textContent: text, hidden: !text });
  }

  // Removes everything that the server has sent, except the access form.
  clear() {
    for (const name of this.#parts.keys()) if (name !== "access") this.#parts.delete(name);
    this.#showParts();
    this.say("");
  }

  async #build() {
    const shadow = this.#host.attachShadow({ mode: "open" });
    const styles = STYLES.map((name) => {
      const link = document.createElement("link");
      shadow.append(
        Object.assign(link, { rel: "stylesheet", href: new URL(`static/styles/${name}.css`, BASE) }),
      );
      return new Promise((resolve) => Object.assign(link, { onload: resolve, onerror: resolve }));
    });
    const [frame] = await Promise.all([fetch(new URL("static/frame.html", BASE)), ...styles]);
    shadow.append(
      Object.assign(document.createElement("template"), { innerHTML: await frame.text() }).content,
    );
    this.root = shadow.querySelector(".dashboard");
    listen(this);
    this.root.addEventListener("input", () => {
      this.#hasTyped = true;
    });
    // A list is not refreshed while the pointer moves over it, so that a click opens the row that was meant.
    this.root.addEventListener("pointermove", ({ target }) => {
      this.#holdUntil = target.closest("[data-hold]") && !this.#isNewQuery ? Date.now() + HOLD_MS : 0;
    });
    document.addEventListener("visibilitychange", () => this.#tick());
    setInterval(() => this.#tick(), 100);
  }

  #tick() {
    if (document.hidden || this.#host.offsetParent === null) return;
    this.root.classList.toggle("dark", this.#host.closest(".dark") !== null);
    if (!this.#isWaiting && Date.now() >= this.#pollAt) this.refresh();
    this.#showStaleness();
  }

  #showAnswer({ parts, now, error, isRefused }) {
    this.#answeredAt = Date.now();
    if (isRefused) this.#pollAt = Number.POSITIVE_INFINITY; // Nothing changes until a token is entered.
    if (isRefused || error) this.clear();
    for (const [name, part] of Object.entries(parts)) this.#parts.set(name, part);
    if (error) this.#showBadQuery(error);
    this.#showParts();
    showTimes(this.root, now);
    if (this.#isNewQuery) this.#arrive();
  }

  #showBadQuery(error) {
    if (!this.query.size) return;
    this.#options.onNavigate("", { replaces: true });
    this.show("");
    this.say(`That link could not be followed: ${error}`);
  }

  #showParts() {
    const page = this.root.querySelector('[data-part="page"]');
    // The page comes first, because it has the places of the live panels.
    if (Date.now() >= this.#holdUntil || !this.#parts.has("page")) {
      showHtml(page, this.#parts.get("page")?.html ?? "", this.#linkBase());
    }
    for (const place of this.root.querySelectorAll("[data-part]")) {
      if (place !== page) showHtml(place, this.#parts.get(place.dataset.part)?.html ?? "", this.#linkBase());
    }
  }

  #linkBase() {
    return { base: BASE, tabId: this.server.tabId };
  }

  // Finishes a navigation: the controls show the new query, and the top of the new page is in view.
  #arrive() {
    const { root, query } = this;
    const place = `${query.get("call") ? "call" : (query.get("page") ?? (query.get("deploy") ? "deploys" : "overview"))} ${query.get("after") ?? query.get("deploy") ?? ""}`;
    this.#isNewQuery = false;
    if (!this.#hasTyped) for (const form of root.querySelectorAll('[data-action="filter"]')) form.reset();
    const ownPage = root.querySelector(".own-page");
    ownPage.href = new URL(`?${new URLSearchParams([...query, ["tab", this.server.tabId]])}`, BASE);
    ownPage.hidden = Boolean(this.#options.isOwnPage);
    if (root.dataset.place !== undefined && root.dataset.place !== place) {
      if (root.getBoundingClientRect().top < 0) root.scrollIntoView();
      if (!root.getRootNode().activeElement)
        root.querySelector('[data-part="page"]').focus({ preventScroll: true });
    }
    root.dataset.place = place;
  }

  // Replaces the verdict as soon as it may be out of date, so that a dead app never reads as healthy.
  #showStaleness() {
    // After a pause, such as a hidden tab, the first request gets a moment to be answered.
    const isOld = this.#isWaiting && Date.now() > Math.max(this.#answeredAt + STALE_MS, this.#pollAt);
    const isStale = Boolean(this.#problem) || (isOld && this.#parts.has("verdict"));
    const banner = this.root.querySelector(".verdict.unknown");
    banner.hidden = !isStale;
    this.root.classList.toggle("stale", isStale);
    if (!isStale) return;
    const since = this.#answeredAt && new Date(this.#answeredAt).toLocaleTimeString([], { hourCycle: "h23" });
    const text = [
      this.#problem ?? "Waiting for the app to answer.",
      since && `What is shown below is from ${since}.`,
      "This page will keep trying.",
    ];
    setText(banner.querySelector("h2"), this.#problem ? "Not answering" : "Unknown");
    setText(banner.querySelector("p"), text.filter(Boolean).join(" "));
  }
}

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
