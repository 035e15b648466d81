// The form in which a viewer types two dates, in their own time zone.

import { toDate } from "./times.js";

const TIME_IF_EMPTY = { since: "00:00", until: "24:00" };

// Returns a Unix time as the form's fields hold it, such as "2026-01-31T09:30:00".
function asLocal(seconds) {
  const date = toDate(seconds);
  return new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, 19);
}

// Fills the form with the current range, if that was chosen by dates or on a chart.
export function fillDates(dashboard, menu) {
  const fields = menu.querySelector("form").elements;
  for (const end of ["since", "until"].filter((each) => dashboard.query.has(each))) {
    [fields[`${end}Date`].value, fields[`${end}Time`].value] = asLocal(dashboard.query.get(end)).split("T");
  }
}

export function chooseDates(dashboard, form) {
  const [since, until] = ["since", "until"].map((end) => {
    const [date, time] = [form.elements[`${end}Date`].value, form.elements[`${end}Time`].value];
    const typed = new Date(`${date}T${time || TIME_IF_EMPTY[end]}`) / 1000;
    // An end that was not edited keeps its time, even if the clocks showed that hour twice.
    const current = Number(dashboard.query.get(end));
    return asLocal(current) === asLocal(typed) ? current : typed;
  });
  if (since >= until) {
    form.querySelector("[role=status]").textContent = "The range must begin before it ends.";
    return;
  }
  const menu = form.closest("details");
  menu.open = false;
  menu.querySelector("summary").focus();
  dashboard.select({ since, until });
}
