// The button that sends a test alert, and shows the webhook's answer.

import { create } from "./dom.js";

let isSending = false;

export async function testAlert(dashboard, button) {
  if (isSending) return;
  const status = button.parentElement.querySelector("[role=status]");
  isSending = true;
  status.textContent = "Sending…";
  const answer = await dashboard.server.ask("test_alert", {}).catch((error) => ({ error: error.message }));
  isSending = false;
  const text = answer.answer ?? answer.error ?? "Only a maintainer may send a test.";
  status.replaceChildren(create("span", { className: answer.has_arrived ? "" : "bad" }, text));
  dashboard.refresh();
}
