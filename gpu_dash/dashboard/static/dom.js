// Puts the server's HTML on the page. Nodes are changed in place, so that the focus, a text selection, an open
// traceback or a half-typed value survives a refresh.

const shown = new WeakMap();
// The content of these elements does not come with their parent's HTML.
const FILLED_ELSEWHERE = "time, gpu-dash-chart, [data-part], [data-keep]";

// Makes `html` the content of `element`. Links lead to the page of its own, for opening in a new browser tab.
export function showHtml(element, html, { base, tabId }) {
  if (shown.get(element) === html) return;
  shown.set(element, html);
  const model = Object.assign(document.createElement("template"), { innerHTML: html }).content;
  for (const link of model.querySelectorAll('a[href^="?"]')) {
    link.dataset.query = link.getAttribute("href");
    const address = new URL(link.dataset.query, base);
    if (tabId) address.searchParams.set("tab", tabId);
    link.href = address;
  }
  patchChildren(element, model);
}

// Returns a new element with these properties and children. Text among the children stays text.
export function create(name, properties = {}, ...children) {
  const element = Object.assign(document.createElement(name), properties);
  element.append(...children);
  return element;
}

export function patchChildren(parent, model) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? node.dataset?.part ?? ""}`;
  const wanted = [...model.childNodes];
  const keys = new Set(wanted.map(keyOf));
  for (const node of [...parent.childNodes]) if (!keys.has(keyOf(node))) node.remove();
  wanted.forEach((fresh, place) => {
    const next = parent.childNodes[place] ?? null;
    // An element is never moved past another to reach a space between tags, as moving it would drop the focus.
    const candidates = fresh.nodeType === Node.TEXT_NODE ? [next] : [...parent.childNodes].slice(place);
    const old = candidates.find((node) => node && keyOf(node) === keyOf(fresh));
    if (!old) {
      parent.insertBefore(fresh, next);
      return;
    }
    while (old.previousSibling?.nodeType === Node.TEXT_NODE && parent.childNodes[place] !== old) {
      old.previousSibling.remove();
    }
    if (parent.childNodes[place] !== old) parent.insertBefore(old, parent.childNodes[place]);
    patch(old, fresh);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patch(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  const isUnedited = node.nodeName === "INPUT" && node.value === node.defaultValue;
  const chosen = node.nodeName === "SELECT" ? model.value : undefined;
  for (const { name } of [...node.attributes]) {
    if (name !== "open" && !model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  if (!node.matches(FILLED_ELSEWHERE)) patchChildren(node, model);
  if (isUnedited && node.value !== node.defaultValue) node.value = node.defaultValue;
  if (chosen !== undefined && node.value !== chosen) node.value = chosen;
}
