// Fills the tab's frame, and polls the server only while the tab is visible.

function startTab({ name, label, plotlyPath, ranges, firstRange, folded, stored, frame, css }) {
  const POLL_MS = 1000;

  if (((window.gpuDashTabs ??= new Set())).has(name)) return;
  window.gpuDashTabs.add(name);
  document.head.append(Object.assign(document.createElement("style"), { textContent: css }));

  const link = serverLink(name);
  const chosen = { range: firstRange ?? ranges[0], function: null };
  let charts = null;
  let settings = null;
  let version = null;
  let pollAt = 0;
  let polls = 0;
  let pending = 0;

  function inView() {
    const root = document.getElementById(name);
    return root && root.offsetParent !== null ? root : null;
  }

  function openIfLinked() {
    if (!link.wasOpenedForTab()) return;
    folded = false;
    pollAt = 0;
    let tries = 50;
    const opening = setInterval(() => {
      if (inView() || tries-- === 0) return clearInterval(opening);
      const overflowed = [...document.querySelectorAll(".overflow-dropdown button")];
      const button = overflowed.find((candidate) => candidate.textContent.trim() === label);
      (button ?? document.getElementById(`${name}_tab-button`))?.click();
    }, 100);
  }

  function build(root) {
    root.innerHTML = frame;
    root.classList.toggle("gd-stored", Boolean(stored));
    charts = chartsIn(root, plotlyPath && link.url(`file=${encodeURI(plotlyPath)}`));
    settings = settingsForm(root, (action) => poll(root, action));
    version = null;
    pollAt = 0;
    for (const range of ranges) {
      const button = Object.assign(document.createElement("button"), { type: "button", textContent: range });
      button.onclick = () => {
        charts.unzoom();
        choose(root, { range });
      };
      root.querySelector(".gd-ranges").append(button);
    }
    markRange(root);
    const select = root.querySelector("select");
    select.onchange = () => choose(root, { function: select.selectedIndex ? select.value : null });
    root.querySelector(".gd-unfold").onclick = () => (folded = false);
    root.querySelector(".gd-sign-in").onclick = link.signIn;
    root.querySelector(".gd-access").onsubmit = (event) => {
      event.preventDefault();
      const field = root.querySelector(".gd-access input");
      link.remember(field.value);
      field.value = "";
      poll(root);
    };
    root.onclick = ({ target }) => {
      if (target.dataset.cancel) poll(root, { cancel: target.dataset.cancel });
      if (target.dataset.export) download(root, target);
    };
  }

  function choose(root, change) {
    Object.assign(chosen, change);
    markRange(root);
    poll(root);
  }

  function markRange(root) {
    for (const button of root.querySelectorAll(".gd-ranges button")) {
      button.setAttribute("aria-pressed", button.textContent === chosen.range);
    }
  }

  async function download(root, button) {
    const status = root.querySelector(".gd-exports small");
    button.disabled = true;
    const progress = (pages) => (status.textContent = `Fetching page ${pages + 1}…`);
    status.textContent = await link.download({ ...chosen, export: button.dataset.export }, progress).then(
      () => "",
      (error) => `The export failed. ${error.message}.`,
    );
    button.disabled = false;
  }

  function showAccess(root, { role, help, sign_in }) {
    if (role !== root.dataset.role) for (const element of root.querySelectorAll("[data-panel]")) showPanel(element, "");
    root.dataset.role = role;
    const form = root.querySelector(".gd-access");
    const title = role === "stranger" ? "These stats are private." : "Error details are for maintainers.";
    form.hidden = role === "maintainer";
    if (form.querySelector("b").textContent !== title) form.querySelector("b").textContent = title;
    if (form.querySelector("span").textContent !== help) form.querySelector("span").textContent = help ?? "";
    form.querySelector(".gd-sign-in").hidden = !sign_in;
    form.querySelector("em").hidden = !link.token;
  }

  function showFunctions(select, names) {
    if (select.shown !== JSON.stringify(names)) {
      select.shown = JSON.stringify(names);
      select.replaceChildren(select.options[0], ...names.map((each) => new Option(each, each)));
    }
    const place = names.indexOf(chosen.function) + 1;
    if (select.selectedIndex !== place) select.selectedIndex = place;
  }

  async function poll(root, action = {}) {
    const number = ++polls;
    pollAt = Date.now() + POLL_MS;
    pending++;
    const answer = await link.ask({ ...chosen, have: version, settings: settings.isOpen(), ...action }).catch(() => null);
    pending--;
    if (number === polls) show(root, answer); // Ignore the answer if a newer request has been sent.
    return answer;
  }

  function show(root, answer) {
    root.querySelector(".gd-offline").hidden = Boolean(answer);
    if (!answer) return;
    showAccess(root, answer);
    if (answer.role === "stranger") {
      version = null;
      pollAt = Infinity; // Nothing will change until a token is entered.
      return;
    }
    for (const [panel, html] of Object.entries(answer.panels)) {
      showPanel(root.querySelector(`[data-panel="${panel}"]`), html);
    }
    showTimes(root, answer.now);
    if (answer.version) {
      version = answer.version;
      if (!answer.functions.includes(chosen.function)) chosen.function = null;
      showFunctions(root.querySelector("select"), answer.functions);
      charts.show(answer.charts);
    }
  }

  function tick() {
    const root = document.hidden ? null : inView();
    if (!root) return;
    if (!root.firstChild) build(root);
    root.classList.toggle("gd-folded", folded);
    if (folded) return;
    if (!pending && Date.now() >= pollAt) poll(root);
    if (root.dataset.role !== "stranger") charts.redraw().catch(console.error);
  }

  openIfLinked();
  addEventListener("hashchange", openIfLinked);
  setInterval(tick, 100);
}
