// Loads plotly.js when the first chart needs it, and draws a chart's picture in the app's theme.

import { create } from "../dom.js";
import { BASE } from "../server.js";

// The margins are fixed, so that a position in the picture can be turned into a time without asking Plotly.
export const MARGIN = { l: 58, r: 12, t: 8, b: 24 };

let loading = null;

function loadPlotly() {
  loading ??= new Promise((resolve, reject) => {
    const appsOwn = window.Plotly;
    const script = create("script", { src: new URL("static/plotly.min.js", BASE) });
    script.onload = () => {
      resolve(window.Plotly);
      if (appsOwn) window.Plotly = appsOwn;
    };
    script.onerror = () => {
      loading = null;
      script.remove();
      reject(new Error("plotly.js did not load."));
    };
    document.head.append(script);
  });
  return loading;
}

// Draws `chart`, which has Plotly's `traces`, and its `layout` apart from the theme.
export async function plot(element, { traces, layout }, width, height) {
  const Plotly = await loadPlotly().catch(() => null);
  element.classList.toggle("failed", !Plotly);
  if (!Plotly || !element.isConnected) return;
  const { color, fontFamily } = getComputedStyle(element);
  const axis = {
    gridcolor: "rgba(136,136,136,0.16)",
    zerolinecolor: "rgba(136,136,136,0.4)",
    automargin: false,
  };
  const themed = {
    ...layout,
    xaxis: { ...axis, tickangle: 0, ticklabelstandoff: 3, ...layout.xaxis },
    yaxis: { ...axis, nticks: 5, ticklabelstandoff: 4, ...layout.yaxis },
    margin: { ...MARGIN, ...layout.margin, autoexpand: false },
    width,
    height,
    font: { color, family: fontFamily, size: 11 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
  };
  await Plotly.react(element, traces, themed, { staticPlot: true });
}
