// Defines <gpu-dash-chart>, which draws the data in its data-chart attribute.
//
// Plotly only draws the picture. The legend, the tooltip and the selection are ours, so that they work alike by
// mouse, keyboard and touch. A chart has a list of stops: the steps of a time range, or single calls.

import { create, patchChildren } from "../dom.js";
import { CallsChart } from "./of-calls.js";
import { TimeChart } from "./over-time.js";
import { MARGIN, plot } from "./plotly.js";

const DRAG_PX = 6;
const DOUBLE_CLICK_MS = 400;

class ChartElement extends HTMLElement {
  static observedAttributes = ["data-chart"];
  #hidden = new Set(); // The names of the series that were switched off in the legend.
  #chart = null;
  #look = null;
  #stop = null; // The index of the stop that the tooltip shows.
  #anchor = null; // While a range is being selected, the index of its first stop.
  #press = null;
  #pointer = null;
  #choseAt = 0;
  #watching = null;

  connectedCallback() {
    if (!this.area) this.#build();
    this.#draw();
    // This notices a new size or theme, and a change that had to wait for the end of a drag.
    this.#watching = setInterval(() => this.#draw(), 250);
  }

  disconnectedCallback() {
    clearInterval(this.#watching);
  }

  attributeChangedCallback() {
    if (this.area) this.#draw();
  }

  #build() {
    this.legend = create("div", { className: "legend" });
    this.picture = create("div", { className: "picture", ariaHidden: "true" });
    this.band = create("div", { className: "band", hidden: true });
    this.tooltip = create("div", { className: "tooltip", role: "status" });
    this.area = create(
      "div",
      { className: "area", tabIndex: 0, role: "application" },
      this.picture,
      this.band,
    );
    this.area.append(this.tooltip);
    this.append(this.legend, this.area);
    this.legend.onclick = ({ target }) => {
      const name = target.closest("button")?.dataset.key;
      if (name !== undefined && !this.#hidden.delete(name)) this.#hidden.add(name);
      this.#draw();
    };
    Object.assign(this.area, {
      onpointerdown: (event) => this.#onPress(event),
      onpointermove: (event) => this.#onMove(event),
      onpointerup: (event) => this.#onRelease(event),
      onpointercancel: () => this.#leave(),
      onpointerleave: ({ pointerType }) => pointerType === "mouse" && !this.#press && this.#leave(),
      onkeydown: (event) => this.#onKey(event),
      onblur: () => this.#press || this.#leave(),
    });
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.area;
    if (!width || this.#anchor !== null || this.#press) return;
    const look = [width, getComputedStyle(this).color, ...this.#hidden, this.dataset.chart].join();
    if (look === this.#look) return;
    this.#look = look;
    const data = JSON.parse(this.dataset.chart);
    const shown = data.series.filter((series) => !this.#hidden.has(series.shownWith ?? series.name));
    const keyOfStop = this.#stop === null ? null : this.#chart.keyOf(this.#stop);
    this.#chart = new (data.edges ? TimeChart : CallsChart)({ ...data, series: shown }, width, height);
    this.area.ariaLabel = `${this.dataset.label}, a chart. ${this.#chart.keyboardHelp}`;
    this.#showLegend(data);
    this.#show(this.#pointer ? this.#stopAt(this.#pointer) : this.#chart.indexOf(keyOfStop));
    plot(this.picture, this.#chart, width, height);
  }

  #showLegend({ series, starts, deploys }) {
    const model = create("div");
    for (const { name, colour, style } of series.filter((each) => !each.shownWith)) {
      const button = create(
        "button",
        { type: "button", ariaPressed: !this.#hidden.has(name) },
        mark(colour, style),
        name,
      );
      button.dataset.key = name;
      model.append(button);
    }
    if (starts?.length) model.append(create("span", {}, create("i", { className: "start" }), "app started"));
    if (deploys?.length)
      model.append(create("span", {}, create("i", { className: "start deploy" }), "deploy"));
    patchChildren(this.legend, model);
  }

  #stopAt({ clientX, clientY }) {
    const box = this.area.getBoundingClientRect();
    return this.#chart.stopAt(clientX - box.left, clientY - box.top);
  }

  #onPress(event) {
    if (event.button !== 0 || !this.#chart) return;
    const stop = this.#stopAt(event);
    // A double click zooms in only once. A drag may begin at any time.
    const isSecondClick = Date.now() < this.#choseAt + DOUBLE_CLICK_MS;
    // A finger cannot hover. So its first tap shows the figures, and only a second tap chooses the stop.
    const chooses = !isSecondClick && (event.pointerType === "mouse" || stop === this.#stop);
    this.#press = { x: event.clientX, stop, chooses };
    this.area.setPointerCapture(event.pointerId);
    this.#show(stop, event.pointerType);
  }

  #onMove(event) {
    if (!this.#chart) return;
    if (event.pointerType === "mouse") this.#pointer = { clientX: event.clientX, clientY: event.clientY };
    const isDrag = this.#press && Math.abs(event.clientX - this.#press.x) > DRAG_PX;
    if (isDrag && this.#chart.hasRanges) this.#anchor ??= this.#press.stop;
    this.#show(this.#stopAt(event), event.pointerType);
  }

  #onRelease() {
    const chooses = this.#anchor !== null || this.#press?.chooses;
    this.#press = null;
    if (!chooses) return;
    this.#choseAt = Date.now();
    this.#choose();
  }

  #onKey(event) {
    const last = (this.#chart?.stops ?? 0) - 1;
    const at = this.#stop;
    const moves = {
      ArrowLeft: at === null ? last : at - 1,
      ArrowRight: at === null ? 0 : at + 1,
      Home: 0,
      End: last,
    };
    if (event.key in moves && last >= 0) {
      const next = Math.max(0, Math.min(last, moves[event.key]));
      this.#anchor = event.shiftKey && this.#chart.hasRanges ? (this.#anchor ?? at ?? next) : null;
      this.#pointer = null;
      this.#show(next, "keyboard");
    } else if (event.key === "Enter" || event.key === " ") {
      this.#choose();
    } else if (event.key === "Escape") {
      this.#leave();
    } else {
      return;
    }
    event.preventDefault();
  }

  #choose() {
    const choice = this.#stop === null ? null : this.#chart.choose(...this.#selected());
    this.#leave();
    if (choice) this.dispatchEvent(new CustomEvent(choice.type, { detail: choice.detail, bubbles: true }));
  }

  #leave() {
    this.#anchor = this.#press = this.#pointer = null;
    this.#show(null);
  }

  // Returns the indexes of the first and the last selected stop.
  #selected() {
    return [this.#anchor ?? this.#stop, this.#stop].sort((a, b) => a - b);
  }

  #show(stop, input = this.input) {
    Object.assign(this, { input });
    this.#stop = stop;
    this.band.hidden = stop === null;
    if (stop === null) return this.tooltip.replaceChildren();
    const { title, rows, box, action } = this.#chart.describe(...this.#selected());
    const verb =
      this.#anchor !== null && input !== "keyboard"
        ? "Release"
        : { mouse: "Click", keyboard: "Press Enter" }[input];
    const lines = rows.map(({ colour, style, name, value }) =>
      create(
        "p",
        {},
        colour ? mark(colour, style) : "",
        create("span", {}, name),
        " ",
        create("b", {}, value ?? ""),
      ),
    );
    const hint = action ? [create("small", {}, `${verb ?? "Tap again"} to ${action}`)] : [];
    patchChildren(this.tooltip, create("div", {}, create("b", {}, title), ...lines, ...hint));
    for (const [side, pixels] of Object.entries(box)) this.band.style[side] = `${pixels}px`;
    this.#placeTooltip(box);
  }

  // Puts the tooltip beside the stop, or above the chart if there is no room.
  #placeTooltip(box) {
    const { offsetWidth: width, offsetHeight: height, style } = this.tooltip;
    const room = this.area.clientWidth;
    const beside = box.left + box.width / 2 < room / 2 ? box.left + box.width + 8 : box.left - width - 8;
    const left = Math.max(0, Math.min(room - width, beside));
    Object.assign(style, { left: `${left}px`, top: `${left === beside ? MARGIN.t : -height}px` });
  }
}

function mark(colour, style) {
  const element = create("i", { className: style === "dotted" ? "dotted" : "dot" });
  element.style.setProperty(style === "dotted" ? "border-color" : "background", colour);
  return element;
}

customElements.define("gpu-dash-chart", ChartElement);
