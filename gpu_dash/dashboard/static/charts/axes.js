// Maps values to pixels, and puts the ticks of a time axis on round times of the viewer's clock.

import { clock, day, isMidnight, toDate } from "../times.js";

const DAY_S = 86400;
const TICK_STEPS_S = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
const TICK_PX = 52;

// Returns the linear function that maps the range `from` onto the range `to`.
export function scale([from0, from1], [to0, to1]) {
  return (value) => to0 + ((value - from0) / (from1 - from0)) * (to1 - to0);
}

// Returns a Plotly axis for Unix seconds. Plotly's own date axis has no time zones.
export function timeAxis([since, until], pixels) {
  const wanted = ((until - since) * TICK_PX) / pixels;
  const step = TICK_STEPS_S.find((seconds) => seconds >= wanted) ?? Math.ceil(wanted / DAY_S) * DAY_S;
  const start = toDate(since);
  const first = Math.floor((start.getHours() * 3600 + start.getMinutes() * 60 + start.getSeconds()) / step);
  const edge = ((until - since) * 14) / pixels; // A label that is nearer to the right edge would be cut off.
  const dates = [];
  for (let count = first; ; count += 1) {
    const date = new Date(start.getFullYear(), start.getMonth(), start.getDate(), 0, 0, count * step);
    if (date / 1000 > until - edge) break;
    if (date / 1000 >= since) dates.push(date);
  }
  return {
    range: [since, until],
    tickvals: dates.map((date) => date / 1000),
    ticktext: dates.map((date) => (isMidnight(date) ? day(date) : clock(date, step < 60))),
    showgrid: false,
    zeroline: false,
  };
}
