// Drawing the server's figures, in the viewer's time zone and the app's theme.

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

// Plotly knows no time zones: it shows a date as it is written.
function wallClock(unixSeconds) {
  const date = new Date(unixSeconds * 1000);
  return new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, -1);
}

function drawChart(Plotly, element, { data, layout }, range) {
  const { color, fontFamily } = getComputedStyle(element);
  const lines = { gridcolor: "rgba(136,136,136,0.2)", zerolinecolor: "rgba(136,136,136,0.4)", automargin: true };
  return Plotly.react(
    element,
    data.map((trace) => ({ ...trace, x: trace.x.map(wallClock) })),
    {
      ...layout,
      xaxis: { ...layout.xaxis, ...lines, range: layout.xaxis.range.map(wallClock), tickangle: 0, nticks: 6 },
      yaxis: { ...layout.yaxis, ...lines, fixedrange: true, separatethousands: true, exponentformat: "none" },
      width: element.clientWidth,
      height: element.clientHeight,
      margin: { l: 52, r: 8, t: 26, b: 36 },
      font: { color, family: fontFamily, size: 11 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: true,
      legend: { orientation: "h", traceorder: "normal", x: 0, y: 1.02, yanchor: "bottom" },
      uirevision: range, // Zoom lasts until the range is changed.
    },
    { displayModeBar: false, showTips: false },
  );
}
