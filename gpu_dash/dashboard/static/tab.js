// Shows the dashboard inside a Gradio tab. The selection is kept in memory, as the address belongs to the app.

import { Dashboard } from "./dashboard.js";
import { Server } from "./server.js";

const started = new Set();

export function start(tabId, label) {
  if (started.has(tabId)) return;
  started.add(tabId);
  const host = document.createElement("div");
  const server = new Server(tabId);
  const dashboard = new Dashboard(host, server, { query: "", onNavigate() {} });
  const tab = () => document.getElementById(tabId);
  let triesToOpen = 0;

  function openIfLinked() {
    if (!server.readLink()) return;
    triesToOpen = 50;
    dashboard.refresh();
  }

  function tick() {
    if (tab()?.offsetParent) {
      triesToOpen = 0;
    } else if (triesToOpen > 0) {
      triesToOpen -= 1;
      const inOverflowMenu = [...document.querySelectorAll(".overflow-dropdown button")];
      const button = inOverflowMenu.find((each) => each.textContent.trim() === label);
      (button ?? document.getElementById(`${tabId}-button`))?.click();
    }
    // Gradio may build the tab's element again, for example after a reload of the app's code.
    if (tab() && host.parentElement !== tab()) tab().append(host);
  }

  openIfLinked();
  addEventListener("hashchange", openIfLinked);
  tick();
  setInterval(tick, 100);
}
