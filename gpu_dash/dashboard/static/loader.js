// Every visitor gets this function with the app's page, so it only waits until the tab is first opened.
// tab.py joins its lines, so each statement needs its semicolon, and a comment needs a line of its own.
export default (id, label, folded) => {
  const timer = setInterval(() => {
    const tab = document.getElementById(id);
    const linked = location.hash.includes("gpu-dash");
    if (!linked && !tab?.offsetParent) return;
    if (folded && !linked) {
      if (tab.querySelector("button")) return;
      const button = tab.appendChild(document.createElement("button"));
      button.textContent = "Show stats";
      button.style.cssText = "color:var(--body-text-color);text-decoration:underline;padding:6px";
      button.onclick = () => {
        folded = false;
        button.remove();
      };
      return;
    }
    clearInterval(timer);
    const root = (window.gradio_config?.root || location.origin + location.pathname).replace(/\/$/, "");
    import(`${root}/gradio_api/gpu-dash/static/tab.js`).then((module) => module.start(id, label));
  }, 150);
};
