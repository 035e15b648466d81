// A chart of single calls. Its data has:
//   series       each with a name, a colour and points; and a marker's symbol, or the width of its lines
//   bands        for a time line, the name of each whole number on the y axis
//   xUnit, unit  otherwise, the titles of the axes
// A point has x and y, and xEnd if it is a line. One with a title and a text is a stop, and may have a link.

import { scale, timeAxis } from "./axes.js";
import { MARGIN } from "./plotly.js";

const NEAR_PX = 30;
const MAX_BAND_CHARS = 14;

export class CallsChart {
  hasRanges = false;
  keyboardHelp = "Arrow keys read each call.";

  constructor({ series, bands, unit, xUnit }, width, height) {
    const all = series.flatMap(({ points }) => points);
    const margin = { ...MARGIN, ...(bands ? { l: 100 } : { b: 40 }) };
    this.points = all.filter((point) => point.title).sort((a, b) => a.x - b.x);
    this.stops = this.points.length;
    this.traces = series.map(trace);
    this.layout = bands
      ? timeLine(all, bands, width - margin.l - margin.r)
      : againstEachOther(all, xUnit, unit);
    this.layout.margin = margin;
    this.x = scale(this.layout.xaxis.range, [margin.l, width - margin.r]);
    this.y = scale(this.layout.yaxis.range, [height - margin.b, margin.t]);
  }

  keyOf(stop) {
    return this.points[stop];
  }

  indexOf(point) {
    const stop = this.points.findIndex(({ x, text }) => x === point?.x && text === point.text);
    return stop < 0 ? null : stop;
  }

  stopAt(x, y) {
    const distances = this.points.map((point) => {
      const across = Math.max(0, this.x(point.x) - x, x - this.x(point.xEnd ?? point.x));
      return Math.hypot(across, this.y(point.y) - y);
    });
    const nearest = Math.min(...distances);
    return nearest <= NEAR_PX ? distances.indexOf(nearest) : null;
  }

  describe(stop) {
    const { x, xEnd, y, title, text, link } = this.points[stop];
    const box = {
      left: this.x(x) - 7,
      width: this.x(xEnd ?? x) - this.x(x) + 14,
      top: this.y(y) - 7,
      height: 14,
    };
    return { title, rows: [{ name: text }], box, action: link && "open the call" };
  }

  choose(stop) {
    const { link } = this.points[stop];
    return link && { type: "follow", detail: link };
  }
}

function trace({ points, colour, symbol, width }) {
  if (!width) {
    const marker = { color: colour, symbol, size: symbol ? 8 : 5, opacity: 0.7 };
    return {
      type: "scatter",
      mode: "markers",
      x: points.map(({ x }) => x),
      y: points.map(({ y }) => y),
      marker,
    };
  }
  return {
    type: "scatter",
    mode: "lines+markers", // The markers keep a very short call visible.
    x: points.flatMap(({ x, xEnd }) => [x, xEnd, null]),
    y: points.flatMap(({ y }) => [y, y, null]),
    line: { color: colour, width },
    marker: { color: colour, size: width },
  };
}

function timeLine(points, bands, pixels) {
  const since = Math.min(...points.map(({ x }) => x));
  const until = Math.max(...points.map(({ xEnd }) => xEnd));
  const room = Math.max(2, (until - since) / 50);
  return {
    xaxis: timeAxis(points.length > 0 ? [since - room, until + room] : [0, 1], pixels),
    yaxis: {
      range: [bands.length - 0.5, -0.5],
      tickvals: [...bands.keys()],
      ticktext: bands.map(label),
      zeroline: false,
    },
  };
}

function againstEachOther(points, xUnit, unit) {
  const highest = (axis) => 1.08 * Math.max(0.001, ...points.map((point) => point[axis]));
  const end = Math.min(highest("x"), highest("y"));
  return {
    xaxis: { range: [0, highest("x")], title: { text: xUnit, standoff: 4 } },
    yaxis: { range: [0, highest("y")], title: { text: unit, standoff: 6 } },
    shapes: [
      { type: "line", x0: 0, y0: 0, x1: end, y1: end, line: { color: "#8a8f98", width: 1, dash: "dot" } },
    ],
  };
}

// Shortens and escapes a function's name. Plotly would render any links and tags in it.
function label(name) {
  const letters = [...name];
  const short = letters.length > MAX_BAND_CHARS ? `${letters.slice(0, MAX_BAND_CHARS - 1).join("")}…` : name;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}
