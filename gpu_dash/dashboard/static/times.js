// Formats Unix times in the viewer's time zone and language.

const formatter = (options) => new Intl.DateTimeFormat([], { hourCycle: "h23", ...options });
const DAY = formatter({ month: "short", day: "numeric" });
const DAY_AND_YEAR = formatter({ dateStyle: "medium" });
const MINUTE = formatter({ timeStyle: "short" });
const ZONE = formatter({ timeZoneName: "short" });
const SECOND = formatter({ timeStyle: "medium" });

export const toDate = (seconds) => new Date(seconds * 1000);
export const isMidnight = (date) => date.getHours() + date.getMinutes() + date.getSeconds() === 0;
const isSameDay = (a, b) => a.toDateString() === b.toDateString();

export function day(date) {
  return (date.getFullYear() === new Date().getFullYear() ? DAY : DAY_AND_YEAR).format(date);
}

export function clock(date, withSeconds = date.getSeconds() !== 0) {
  return (withSeconds ? SECOND : MINUTE).format(date);
}

// Returns text such as "Dec 29, 10:00 to 10:15".
export function period(since, until) {
  const [start, end] = [since, until].map(toDate);
  const withSeconds = start.getSeconds() !== 0 || end.getSeconds() !== 0;
  const endDay = isSameDay(start, end) ? "" : `${day(end)}, `;
  const [from, to] = [start, end].map((date) => clock(date, withSeconds) + zoneNearChange(date));
  return `${day(start)}, ${from} to ${endDay}${to}`;
}

// When the clocks go back, an hour comes twice. So a time near a change of the clocks gets its zone's name.
function zoneNearChange(date) {
  const [before, after] = [-1, 1].map((hours) =>
    new Date(Number(date) + hours * 3600000).getTimezoneOffset(),
  );
  return before === after
    ? ""
    : ` ${ZONE.formatToParts(date).find(({ type }) => type === "timeZoneName").value}`;
}

// Fills in each <time>. `now` is the server's time, because the viewer's clock may be wrong.
export function showTimes(root, now) {
  for (const time of root.querySelectorAll("time")) {
    const date = toDate(time.dataset.at);
    const exact = `${day(date)}, ${clock(date, true)}${zoneNearChange(date)}`;
    const text = "ago" in time.dataset ? ago(now - time.dataset.at) : exact;
    if (time.textContent !== text) time.textContent = text;
    if (time.title !== exact) time.title = exact;
  }
}

function ago(seconds) {
  if (seconds >= 2 * 86400) return `${Math.floor(seconds / 86400)} days ago`;
  if (seconds >= 3600) return `${Math.floor(seconds / 3600)} h ago`;
  if (seconds >= 60) return `${Math.floor(seconds / 60)} min ago`;
  return seconds >= 5 ? `${Math.floor(seconds)} s ago` : "just now";
}
