// Handles the links, buttons and forms in the server's HTML. A button or form names its handler in data-action.

import { testAlert } from "./alerts.js";
import { chooseDates, fillDates } from "./dates.js";
import { exportCalls } from "./export.js";
import { startSelfTest } from "./self-test.js";
import { changeSettings } from "./settings.js";

const CANCEL_PAUSE_MS = 1000;

export function listen(dashboard) {
  const { root, server } = dashboard;
  let cancelledAt = 0;

  function useToken(token) {
    server.setToken(token);
    dashboard.refresh();
  }

  const actions = {
    unlock(form) {
      const typed = form.elements.token.value;
      useToken(new URLSearchParams(typed.trim().split("#")[1]).get("gpu-dash-token") ?? typed);
      form.reset();
    },
    lock() {
      dashboard.clear();
      useToken("");
    },
    "sign-in": () => server.leaveFor("login/huggingface"),
    "sign-out"() {
      server.setToken("");
      server.leaveFor("logout");
    },
    // When a call is cancelled, the next call's button takes its place. A double click must not reach that one.
    async cancel(button, event) {
      if (event.detail > 1 || Date.now() < cancelledAt + CANCEL_PAUSE_MS) return;
      cancelledAt = Date.now();
      const answer = await server.ask("cancel", { id: button.value }).catch((error) => error);
      dashboard.say(
        answer.cancelled ? "" : (answer.message ?? "That call was not cancelled. It may have ended."),
      );
      dashboard.refresh();
    },
    filter: (form) => dashboard.select(Object.fromEntries(new FormData(form))),
    "choose-dates": (form) => chooseDates(dashboard, form),
    "change-settings": (form) => changeSettings(dashboard, form),
    "test-alert": (button) => testAlert(dashboard, button),
    "self-test": (button) => startSelfTest(dashboard, button),
    export: (button) => exportCalls(dashboard, button.value),
  };

  function follow(event) {
    const { target, button, ctrlKey, metaKey, shiftKey } = event;
    const isSelectingText = !target.closest("a") && `${getSelection()}` !== "";
    const link = target.closest("a") ?? target.closest("tr.opens")?.querySelector("a");
    if (!link || isSelectingText || button > 1) return;
    event.preventDefault();
    if (link.target || button === 1 || ctrlKey || metaKey || shiftKey) server.openInNewTab(link.href);
    else dashboard.navigate(link.dataset.query);
  }

  root.addEventListener("click", (event) => {
    const { target } = event;
    for (const menu of root.querySelectorAll(".dates[open]")) menu.open = menu.contains(target);
    const button = target.closest("button[data-action]");
    if (button) actions[button.dataset.action](button, event);
    else follow(event);
  });
  root.addEventListener("auxclick", follow);
  root.addEventListener("submit", (event) => {
    event.preventDefault();
    actions[event.target.dataset.action](event.target);
  });
  root.addEventListener("change", ({ target }) => {
    if (!target.matches("select[data-filter]")) return;
    if (target.form) actions.filter(target.form);
    else dashboard.select({ [target.name]: target.value, group: "" });
  });
  root.addEventListener("keydown", ({ key, target }) => {
    const menu = key === "Escape" && target.closest(".dates[open]");
    if (!menu) return;
    menu.open = false;
    menu.querySelector("summary").focus();
  });
  root.addEventListener(
    "toggle",
    ({ target }) => target.matches(".dates[open]") && fillDates(dashboard, target),
    true,
  );
  // The charts send these.
  root.addEventListener("zoom", ({ detail }) => dashboard.select(detail));
  root.addEventListener("follow", ({ detail }) => dashboard.navigate(detail));
}
