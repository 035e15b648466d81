// Puts the server's HTML on the page. Nodes are changed in place, so that a tooltip, a selection, an open
// traceback or a button that is being pressed survives a refresh.

function showPanel(element, html) {
  if (element.shown === html) return;
  element.shown = html;
  patchChildren(element, Object.assign(document.createElement("template"), { innerHTML: html }).content);
}

function patchChildren(parent, model) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const wanted = [...model.childNodes];
  const keys = new Set(wanted.map(keyOf));
  for (const node of [...parent.childNodes]) if (!keys.has(keyOf(node))) node.remove();
  wanted.forEach((fresh, place) => {
    const old = [...parent.childNodes].slice(place).find((node) => keyOf(node) === keyOf(fresh));
    const next = parent.childNodes[place] ?? null;
    if (old) patch(old, fresh);
    if (!old || old !== next) parent.insertBefore(old ?? fresh, next);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patch(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  for (const { name } of [...node.attributes]) {
    if (name !== "open" && !model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  if (node.nodeName !== "TIME") patchChildren(node, model);
}

// Fills in each <time>. `now` is the server's time, because the viewer's clock may be wrong.
function showTimes(root, now) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dataset.at * 1000);
    const today = date.toDateString() === new Date().toDateString();
    const exact = date.toLocaleString([], { timeStyle: "medium", dateStyle: today ? undefined : "medium", hourCycle: "h23" });
    const text = "ago" in time.dataset ? ago(now - time.dataset.at) : exact;
    if (time.textContent !== text) time.textContent = text;
    if (time.title !== exact) time.title = exact;
  }
}

function ago(seconds) {
  const units = [[86400, "days", 2], [3600, "h", 1], [60, "min", 1], [1, "s", 5]];
  const [size, unit] = units.find(([size, , least]) => seconds >= size * least) ?? [];
  return size ? `${Math.floor(seconds / size)} ${unit} ago` : "just now";
}
