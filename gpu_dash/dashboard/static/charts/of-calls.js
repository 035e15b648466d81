// A chart of single calls, or of one call's readings. Its data has:
//   series       each with a name, a colour and points; and a marker's symbol, the width of its lines, or a
//                style, "curve" or "dotted", that joins its points
//   bands        for a time line, the name of each whole number on the y axis
//   xUnit, unit  otherwise, the titles of the axes
//   hasDiagonal  whether to draw the line on which x equals y
//   stopsAre     what a stop is, if not a call
// A point has x and y, and xEnd if it is a line. One with a title and a text is a stop, and may have a link.

import { scale, timeAxis } from "./axes.js";
import { MARGIN } from "./plotly.js";

const NEAR_PX = 30;
const MAX_BAND_CHARS = 14;

export class CallsChart {
  hasRanges = false;

  constructor({ series, bands, unit, xUnit, hasDiagonal, stopsAre = "call" }, width, height) {
    this.keyboardHelp = `Arrow keys read each ${stopsAre}.`;
    const all = series.flatMap(({ points }) => points);
    const margin = { ...MARGIN, ...(bands ? { l: 100 } : { b: 40 }) };
    this.points = all.filter((point) => point.title).sort((a, b) => a.x - b.x);
    this.stops = this.points.length;
    this.traces = series.map(trace);
    this.layout = bands
      ? timeLine(all, bands, width - margin.l - margin.r)
      : againstEachOther(all, xUnit, unit, hasDiagonal);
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

function trace({ points, colour, symbol, width, style }) {
  if (!width) {
    const marker = { color: colour, symbol, size: symbol ? 8 : 5, opacity: 0.7 };
    return {
      type: "scatter",
      mode: style ? "lines" : "markers",
      // A reading is the highest since the one before it, so the curve rises first and then runs level.
      line: { color: colour, width: 2, shape: "vh", dash: style === "dotted" ? "dot" : "solid" },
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

function againstEachOther(points, xUnit, unit, hasDiagonal) {
  const [x, y] = ["x", "y"].map((axis) => rangeFromZero(points.map((point) => point[axis])));
  const end = Math.min(x[1], y[1]);
  const line = { color: "#8a8f98", width: 1, dash: "dot" };
  return {
    xaxis: { range: x, title: { text: asText(xUnit), standoff: 4 } },
    // Only the lanes of phases lie below zero, and they have no value.
    yaxis: { range: y, title: { text: unit, standoff: 6 }, ...(y[0] < 0 && { tickvals: ticksUpTo(y[1]) }) },
    shapes: hasDiagonal ? [{ type: "line", x0: 0, y0: 0, x1: end, y1: end, line }] : [],
  };
}

function rangeFromZero(values) {
  const [lowest, highest] = [Math.min(0, ...values), Math.max(0.001, ...values)];
  const room = 0.06 * (highest - lowest);
  return [lowest < 0 ? lowest - room : 0, highest + room];
}

function ticksUpTo(highest) {
  const power = 10 ** Math.floor(Math.log10(highest / 4));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= highest / 4);
  return Array.from({ length: Math.floor(highest / step) + 1 }, (_, count) => count * step);
}

function label(name) {
  const letters = [...name];
  const short = letters.length > MAX_BAND_CHARS ? `${letters.slice(0, MAX_BAND_CHARS - 1).join("")}…` : name;
  return asText(short);
}

// Plotly would render any links and tags in a name.
function asText(name) {
  return name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}
