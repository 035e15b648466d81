// A chart of a time range in steps. Its data has:
//   edges     the Unix times at which the steps begin and end
//   span      the range of the x axis
//   fillsSpan whether the first and the last step are drawn out to the ends of the span
//   series    each with a name, a colour, a style ("bars", "line" or "dotted") and one value or null for each step
//   starts    the times at which the app restarted
//   deploys   the time and the id of each deploy
//   unit      the title of the y axis
//   format    how a value is written: "count", "seconds" or "mb"
//   overlaid  whether bars are drawn over each other, and not stacked

import { period } from "../times.js";
import { scale, timeAxis } from "./axes.js";
import { MARGIN } from "./plotly.js";

const RESTART_LINE = { color: "#8a8f98", width: 1, dash: "3px,3px" };
const DEPLOY_LINE = { color: "#8a8f98", width: 2 };
const number = (value, options) => value.toLocaleString("en", options);
const FORMATS = {
  count: number,
  mb: (value) => `${number(Math.round(value))} MB`,
  seconds(value) {
    const digits = { maximumSignificantDigits: 3 };
    if (value < 1) return `${number(value * 1000, digits)} ms`;
    return `${value < 100 ? number(value, digits) : number(Math.round(value))} s`;
  },
};

export class TimeChart {
  hasRanges = true;
  keyboardHelp = "Arrow keys read each step. Hold Shift to select several, and press Enter to zoom in.";

  constructor(data, width, height) {
    this.data = data;
    this.stops = data.edges.length - 1;
    this.height = height - MARGIN.t - MARGIN.b;
    this.toPixels = scale(data.span, [MARGIN.l, width - MARGIN.r]);
    // A short first or last step is drawn at full width. The steps of memory readings may pass the span.
    const [since, until] = data.span;
    this.drawnEdges = data.edges.map((edge) => Math.max(since, Math.min(until, edge)));
    if (data.fillsSpan) Object.assign(this.drawnEdges, { 0: since, [this.stops]: until });
    this.traces = data.series.map((series) => this.#trace(series));
    const mark = (at, line) => ({ type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line });
    this.layout = {
      barmode: data.overlaid ? "overlay" : "stack",
      xaxis: timeAxis(data.span, width - MARGIN.l - MARGIN.r),
      yaxis: this.#valueAxis(),
      shapes: [
        ...data.starts.map((at) => mark(at, RESTART_LINE)),
        ...data.deploys.map(([at]) => mark(at, DEPLOY_LINE)),
      ],
    };
  }

  keyOf(stop) {
    return this.data.edges[stop + 1] - 0.001;
  }

  // Returns the step that contains a time, or null.
  indexOf(time) {
    const { edges } = this.data;
    return time !== null && time >= edges[0] && time < edges.at(-1)
      ? edges.findLastIndex((edge) => edge <= time)
      : null;
  }

  stopAt(x) {
    const stop = this.drawnEdges.findLastIndex((edge) => this.toPixels(edge) <= x);
    return Math.max(0, Math.min(this.stops - 1, stop));
  }

  describe(first, last) {
    const { edges, series, format } = this.data;
    const rows = series
      .filter(({ values }) => values[first] !== null)
      .map((each) => ({ ...each, value: FORMATS[format](each.values[first]) }));
    for (const [at, id] of this.data.deploys) {
      if (this.indexOf(at) === first) rows.push({ name: "deploy", value: id });
    }
    const [left, right] = [first, last + 1].map((edge) => this.toPixels(this.drawnEdges[edge]));
    return {
      title: period(edges[first], edges[last + 1]),
      rows: first !== last ? [] : rows.length > 0 ? rows : [{ name: "Nothing in this step" }],
      box: { left, width: right - left, top: MARGIN.t, height: this.height },
      action: this.#isFinest(first, last) ? "list the calls" : "zoom in",
    };
  }

  choose(first, last) {
    const range = { since: this.data.edges[first], until: this.data.edges[last + 1] };
    return { type: "zoom", detail: this.#isFinest(first, last) ? { page: "calls", ...range } : range };
  }

  #isFinest(first, last) {
    return this.stops === 1 || this.data.edges[last + 1] - this.data.edges[first] <= 1;
  }

  #trace({ values, colour, style }) {
    const widths = values.map((_, step) => this.drawnEdges[step + 1] - this.drawnEdges[step]);
    const points = { x: widths.map((width, step) => this.drawnEdges[step] + width / 2), y: values };
    if (style === "bars") {
      return {
        ...points,
        type: "bar",
        width: widths.map((width) => width * 0.82),
        marker: { color: colour, line: { width: 0 } },
      };
    }
    // Only a value with no neighbour gets a marker, as it would not show in a line.
    const isAlone = (step) => (values[step - 1] ?? null) === null && (values[step + 1] ?? null) === null;
    return {
      ...points,
      type: "scatter",
      mode: "lines+markers",
      cliponaxis: false,
      line: {
        color: colour,
        width: style === "dotted" ? 1 : 1.8,
        dash: style === "dotted" ? "dot" : "solid",
      },
      marker: {
        color: colour,
        opacity: 1,
        line: { width: 0 },
        size: values.map((_, step) => (isAlone(step) ? 4 : 0)),
      },
    };
  }

  #valueAxis() {
    const { series, format, unit, edges } = this.data;
    const highest = Math.max(0, ...series.flatMap(({ values }) => values));
    const highestSum = Math.max(
      ...edges.map((_, step) => series.reduce((sum, { values }) => sum + (values[step] ?? 0), 0)),
    );
    return {
      title: { text: unit, standoff: 6 },
      rangemode: "tozero",
      tickformat: highest >= 1000 ? "~s" : "",
      dtick: format === "count" && highestSum < 5 ? 1 : undefined,
      autorangeoptions: { include: format === "mb" ? Math.max(1, 1.1 * highest) : 0 }, // Room above a flat line.
    };
  }
}
