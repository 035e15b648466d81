// Draws the server's figures, in the viewer's time zone and the app's theme.

function loadPlotly(url) {
  window.gpuDashPlotly ??= new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: url });
    script.onload = () => resolve(window.Plotly);
    script.onerror = () => {
      window.gpuDashPlotly = null;
      script.remove();
      reject(new Error("plotly.js did not load"));
    };
    document.head.append(script);
  });
  return window.gpuDashPlotly;
}

// Returns a Unix time as local date text. Plotly has no time zones, and shows a date as it is written.
function wallClock(unixSeconds) {
  const date = new Date(unixSeconds * 1000);
  return new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, -1);
}

function drawChart(Plotly, element, { data, layout }, zoom) {
  const { color, fontFamily } = getComputedStyle(element);
  const { backgroundColor } = getComputedStyle(element.parentElement);
  const lines = { gridcolor: "rgba(136,136,136,0.18)", zerolinecolor: "rgba(136,136,136,0.4)", automargin: true };
  const isTime = layout.xaxis.type === "date";
  const range = zoom && isTime ? [...zoom] : layout.xaxis.range?.map(wallClock);
  const ticks = { tickangle: 0, nticks: Math.max(3, Math.floor(element.clientWidth / 110)), spikethickness: -2, spikedash: "solid", spikecolor: "#8886" };
  return Plotly.react(
    element,
    // Always a new array: if Plotly sees no new data, it does not recompute the axis range.
    data.map((trace) => ({ ...trace, x: trace.x.map(isTime ? wallClock : Number), visible: !element.legend.hides(trace) })),
    {
      ...layout,
      shapes: layout.shapes?.map((shape) => ({ ...shape, x0: wallClock(shape.x0), x1: wallClock(shape.x1) })),
      xaxis: { ...layout.xaxis, ...lines, ...ticks, range, autorange: !range },
      yaxis: { ...layout.yaxis, ...lines, fixedrange: true, separatethousands: true, exponentformat: "none" },
      width: element.clientWidth,
      height: element.clientHeight,
      margin: { l: 52, r: 8, t: 8, b: 36 },
      font: { color, family: fontFamily, size: 11 },
      hoverlabel: { bgcolor: backgroundColor, bordercolor: "#8888", font: { color, family: fontFamily, size: 12 } },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // Let a touch drag scroll the page.
    },
    { displayModeBar: false, showTips: false, doubleClick: "autosize" },
  );
}

// Adds a legend above a chart, as Plotly's legend would fill half of a narrow chart. A click hides a series.
function legendAbove(element) {
  const legend = Object.assign(document.createElement("div"), { className: "gd-legend" });
  const hidden = new Set();
  const groupOf = (trace) => trace.legendgroup ?? trace.name;
  element.before(legend);
  legend.onclick = ({ target }) => {
    const group = target.closest("button")?.dataset.key;
    if (group !== undefined && !hidden.delete(group)) hidden.add(group);
    element.look = null;
  };
  return {
    hides: (trace) => hidden.has(groupOf(trace)),
    show({ data, layout }) {
      const model = document.createElement("div");
      for (const trace of data.filter((each) => each.showlegend !== false)) {
        const button = Object.assign(document.createElement("button"), { type: "button" });
        const mark = Object.assign(document.createElement("i"), { className: trace.line?.dash ? "gd-dash" : "gd-dot" });
        mark.style.background = mark.style.borderColor = trace.line?.color ?? trace.marker.color;
        button.dataset.key = groupOf(trace);
        button.setAttribute("aria-pressed", !hidden.has(groupOf(trace)));
        // The name is escaped for Plotly, so this turns it back into text.
        button.append(mark, new DOMParser().parseFromString(trace.name, "text/html").body.textContent);
        model.append(button);
      }
      if (layout.shapes?.length) model.insertAdjacentHTML("beforeend", '<span><i class="gd-start"></i>app started</span>');
      patchChildren(legend, model);
    },
  };
}

// Manages all the charts of one tab. They share a zoom, and only those near the screen are drawn.
function chartsIn(root, plotlyUrl) {
  const elements = [...root.querySelectorAll("[data-chart]")];
  const reset = root.querySelector(".gd-unzoom");
  let figures = null;
  let zoom = null;
  let pointer = null;
  let drawing = false;

  function setZoom(range) {
    zoom = range;
    reset.hidden = !zoom;
  }
  reset.onclick = () => setZoom(null);
  for (const type of ["pointermove", "pointerdown", "pointerup"]) addEventListener(type, (event) => (pointer = event), true);

  function listenForZoom(element) {
    element.hasZoomListener = true;
    element.on("plotly_relayout", (change) => {
      if (element.layout.xaxis.type !== "date") return;
      const ends = [0, 1].map((end) => change[`xaxis.range[${end}]`] ?? element.layout.xaxis.range[end]);
      if (change["xaxis.autorange"]) setZoom(null);
      else if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) setZoom(ends);
    });
  }

  async function draw(element) {
    const figure = figures[element.dataset.chart];
    const { top, bottom } = element.getBoundingClientRect();
    const look = `${element.clientWidth} ${getComputedStyle(element).color} ${zoom}`;
    const isFar = element.figure !== undefined && (bottom < -300 || top > innerHeight + 300);
    if (isFar || (element.figure === figure && element.look === look)) return;
    Object.assign(element, { figure, look });
    (element.legend ??= legendAbove(element)).show(figure ?? { data: [], layout: {} });
    const Plotly = figure?.data.length && plotlyUrl && (await loadPlotly(plotlyUrl).catch(() => null));
    if (!Plotly) {
      if (element.hasZoomListener) (await loadPlotly(plotlyUrl)).purge(element);
      element.hasZoomListener = false;
      const textContent = figure?.layout.meta ?? "This chart could not be drawn.";
      element.replaceChildren(Object.assign(document.createElement("p"), { className: "gd-empty", textContent }));
      return;
    }
    element.querySelector(".gd-empty")?.remove();
    await drawChart(Plotly, element, figure, zoom);
    if (!element.hasZoomListener) listenForZoom(element);
    if (pointer && element.matches(":hover")) {
      const { clientX, clientY } = pointer;
      element.querySelector(".nsewdrag")?.dispatchEvent(new MouseEvent("mousemove", { clientX, clientY, bubbles: true }));
    }
  }

  return {
    unzoom: () => setZoom(null),
    show: (fresh) => (figures = fresh),
    // Draws the charts that have changed. Callers do not await it, so the panels refresh while plotly.js downloads.
    async redraw() {
      if (!figures || drawing) return;
      drawing = true;
      try {
        for (const element of elements) if (!pointer?.buttons) await draw(element);
      } finally {
        drawing = false;
      }
    },
  };
}
