// Fills the tab's frame, and asks the server for news only while someone is looking at it.

function startTab({ name, label, plotlyPath, ranges, frame, css }) {
  const POLL_MS = 1000;
  const CHARTS_MS = 5000;
  const TOKEN_KEY = `gpu-dash-token:${location.pathname}`;

  if (((window.gpuDashTabs ??= new Set())).has(name)) return;
  window.gpuDashTabs.add(name);
  document.head.append(Object.assign(document.createElement("style"), { textContent: css }));

  let token = "";
  let range = ranges[0];
  let pollAt = 0;
  let chartsAt = 0;
  let lookedLike = "";

  // Storage can be forbidden inside a frame. The token then lasts until the page is left.
  function remember(value) {
    token = value;
    try { sessionStorage.setItem(TOKEN_KEY, value); } catch {}
  }
  try { token = sessionStorage.getItem(TOKEN_KEY) ?? ""; } catch {}

  function refreshNow() {
    pollAt = chartsAt = 0;
  }

  function apiUrl(path) {
    const config = window.gradio_config ?? {};
    const root = (config.root || location.origin + location.pathname).replace(/\/$/, "");
    return `${root}${config.api_prefix ?? "/gradio_api"}/${path}`;
  }

  // A fragment is never sent to a server. It is also taken out of the address bar at once.
  function followLink() {
    const linked = new URLSearchParams(location.hash.slice(1)).get("gpu-dash-token");
    if (!linked) return;
    remember(linked);
    refreshNow();
    setTimeout(() => history.replaceState(history.state, "", location.pathname + location.search), 100);
    let tries = 50;
    const opening = setInterval(() => {
      if (inView() || tries-- === 0) return clearInterval(opening);
      const overflowed = [...document.querySelectorAll(".overflow-dropdown button")];
      const button = overflowed.find((candidate) => candidate.textContent.trim() === label);
      (button ?? document.getElementById(`${name}_tab-button`))?.click();
    }, 100);
  }

  function inView() {
    const root = document.getElementById(name);
    return root && root.offsetParent !== null ? root : null;
  }

  function build(root) {
    root.innerHTML = frame;
    for (const choice of ranges) {
      const button = Object.assign(document.createElement("button"), { type: "button", textContent: choice });
      button.onclick = () => {
        range = choice;
        markRange(root);
        refreshNow();
      };
      root.querySelector(".gd-ranges").append(button);
    }
    markRange(root);
    root.querySelector("form").onsubmit = (event) => {
      event.preventDefault();
      const field = root.querySelector("input");
      remember(field.value);
      field.value = "";
      refreshNow();
    };
    refreshNow();
  }

  function markRange(root) {
    for (const button of root.querySelectorAll(".gd-ranges button")) {
      button.setAttribute("aria-pressed", button.textContent === range);
    }
  }

  function showAccess(root, { role, help }, offered) {
    root.dataset.role = role;
    const form = root.querySelector("form");
    form.hidden = role === "maintainer";
    form.querySelector("b").textContent =
      role === "stranger" ? "These stats are private." : "Error details are for maintainers.";
    form.querySelector("span").textContent = help;
    form.querySelector("em").hidden = !offered;
  }

  function showPanel(element, html) {
    if (element.shown === html) return false;
    const open = new Set([...element.querySelectorAll("details[open]")].map((details) => details.dataset.key));
    element.innerHTML = element.shown = html;
    for (const details of element.querySelectorAll("details")) details.open = open.has(details.dataset.key);
    for (const time of element.querySelectorAll("time")) {
      const date = new Date(time.dataset.at * 1000);
      const today = date.toDateString() === new Date().toDateString();
      time.textContent = date.toLocaleString([], { timeStyle: "medium", dateStyle: today ? undefined : "medium", hourCycle: "h23" });
    }
    return true;
  }

  async function showCharts(root, figures, shownRange) {
    const Plotly = plotlyPath && (await loadPlotly(apiUrl(`file=${encodeURI(plotlyPath)}`)).catch(() => null));
    for (const element of root.querySelectorAll("[data-chart]")) {
      const figure = figures[element.dataset.chart];
      if (Plotly && figure) {
        element.querySelector(".gd-empty")?.remove();
        await drawChart(Plotly, element, figure, shownRange);
      } else {
        Plotly?.purge(element);
        element.innerHTML = '<p class="gd-empty">This chart could not be drawn.</p>';
      }
    }
  }

  async function poll(root) {
    const query = { token, range, charts: Date.now() >= chartsAt };
    pollAt = Date.now() + POLL_MS;
    if (query.charts) chartsAt = Date.now() + CHARTS_MS;
    const response = await fetch(apiUrl(`run/${name}`), {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ data: [query] }),
      signal: AbortSignal.timeout(15000),
    });
    if (!response.ok) throw new Error(`The server answered ${response.status}`);
    const [answer] = (await response.json()).data;
    showAccess(root, answer, query.token);
    for (const element of root.querySelectorAll("[data-panel]")) {
      const changed = showPanel(element, answer.panels?.[element.dataset.panel] ?? "");
      if (changed && element.dataset.panel === "recent" && !query.charts) chartsAt = 0;
    }
    // Not awaited: the figures above stay live while plotly.js downloads.
    if (answer.charts) showCharts(root, answer.charts, query.range).catch(console.error);
  }

  async function tick() {
    const root = document.hidden ? null : inView();
    if (root) {
      if (!root.firstChild) build(root);
      const looksLike = `${root.clientWidth} ${getComputedStyle(root).color}`;
      if (looksLike !== lookedLike) chartsAt = 0;
      lookedLike = looksLike;
      if (Date.now() >= pollAt) {
        root.querySelector(".gd-offline").hidden = await poll(root).then(() => true, () => false);
      }
    }
    setTimeout(tick, 100);
  }

  followLink();
  addEventListener("hashchange", followLink);
  tick();
}
