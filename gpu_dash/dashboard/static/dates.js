// The form in which a viewer types two dates, in their own time zone.

import { toDate } from "./times.js";

// Fills the form with the current range, if that was chosen by dates or on a chart.
export function fillDates(dashboard, menu) {
  const fields = menu.querySelector("form").elements;
  for (const end of ["since", "until"]) {
    if (!dashboard.query.has(end)) continue;
    const date = toDate(dashboard.query.get(end));
    const local = new Date(date - date.getTimezoneOffset() * 60000).toISOString();
    fields[`${end}Date`].value = local.slice(0, 10);
    fields[`${end}Time`].value = local.slice(11, 19);
  }
}

export function chooseDates(dashboard, form) {
  const { sinceDate, sinceTime, untilDate, untilTime } = form.elements;
  const since = new Date(`${sinceDate.value}T${sinceTime.value || "00:00"}`) / 1000;
  const until = new Date(`${untilDate.value}T${untilTime.value || "24:00"}`) / 1000;
  if (!(since < until)) {
    form.querySelector("[role=status]").textContent = "The range must begin before it ends.";
    return;
  }
  const menu = form.closest("details");
  menu.open = false;
  menu.querySelector("summary").focus();
  dashboard.select({ since, until });
}
