// The settings form. It sends only the fields that were edited, as one change.

import { create } from "./dom.js";

const DOUBLE_CLICK_MS = 1000;
let appliedAt = 0;

export async function changeSettings(dashboard, form) {
  const status = form.querySelector("[role=status]");
  const say = (text, isBad) =>
    status.replaceChildren(create("span", { className: isBad ? "bad" : "" }, text));
  const edits = editsIn(form);
  if (Object.keys(edits).length === 0) {
    if (Date.now() > appliedAt + DOUBLE_CLICK_MS) say("Nothing has been edited.");
    return;
  }
  const answer = await dashboard.server.ask("change_settings", { edits }).catch(() => null);
  if (!answer) return say("The app did not answer, so it may not have changed.", true);
  if (answer.error || answer.isRefused) {
    return say(`Nothing was changed. ${answer.error ?? "Only a maintainer may change settings."}`, true);
  }
  await dashboard.refresh();
  form.reset();
  appliedAt = Date.now();
  const lockouts = [...dashboard.root.querySelectorAll('[data-part="page"] > .warning')];
  const next =
    lockouts.map((warning) => warning.textContent).join(" ") || "The top of this page says how to keep it.";
  say(`Applied. ${next}`, lockouts.length > 0);
}

function editsIn(form) {
  const edits = {};
  for (const input of form.querySelectorAll("input")) {
    if (input.value === input.defaultValue) continue;
    const { setting, function: name } = input.dataset;
    if (name === undefined) {
      edits[setting] = input.value;
    } else {
      edits.functions ??= Object.create(null); // A function may have any name, even "__proto__".
      edits.functions[name] = { ...edits.functions[name], [setting]: input.value };
    }
  }
  return edits;
}
