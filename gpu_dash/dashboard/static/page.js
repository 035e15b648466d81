// Shows the dashboard as a page of its own. The selection is kept in the address, so Back and bookmarks work.

import { Dashboard } from "./dashboard.js";
import { Server } from "./server.js";

const given = new URLSearchParams(location.search);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  const theme = given.get("__theme") ?? "system"; // Gradio's own way to choose one.
  document.body.classList.toggle("dark", theme === "system" ? prefersDark.matches : theme === "dark");
}

function onNavigate(query, { replaces } = {}) {
  const address = new URLSearchParams(query);
  for (const key of ["tab", "__theme"]) if (given.has(key)) address.set(key, given.get(key));
  history[replaces ? "replaceState" : "pushState"](null, "", `?${address}`);
}

applyTheme();
prefersDark.addEventListener("change", applyTheme);

const server = new Server(given.get("tab"));
server.readLink();
const host = document.getElementById("dashboard");
const dashboard = new Dashboard(host, server, { query: location.search, onNavigate, isOwnPage: true });
addEventListener("popstate", () => dashboard.show(location.search));
addEventListener("hashchange", () => server.readLink() && dashboard.refresh());
