// Talks to the server: finds its address, keeps the token, and calls the tab's handler.

function serverLink(name) {
  const keyOf = (what) => `gpu-dash-${what}:${location.pathname}`;
  // A browser may block storage inside an iframe. The token then lasts only until the page is closed.
  const recall = (what) => { try { return sessionStorage.getItem(keyOf(what)) ?? ""; } catch { return ""; } };
  const keep = (what, value) => { try { sessionStorage.setItem(keyOf(what), value); } catch {} };
  const config = () => window.gradio_config ?? {};
  const root = () => (config().root || location.origin + location.pathname).replace(/\/$/, "");

  const link = {
    token: recall("token"),
    url: (path) => `${root()}${config().api_prefix ?? "/gradio_api"}/${path}`,

    remember(token) {
      link.token = token;
      keep("token", token);
    },

    async ask(query) {
      const response = await fetch(link.url(`run/${name}`), {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        body: JSON.stringify({ data: [{ ...query, token: link.token }] }),
        signal: AbortSignal.timeout(15000),
      });
      if (!response.ok) throw new Error(`The server answered ${response.status}`);
      return (await response.json()).data[0];
    },

    signIn() {
      keep("signing-in", "yes");
      window.parent?.postMessage({ type: "SET_SCROLLING", enabled: true }, "*"); // As Gradio's own button does.
      location.assign(`${root()}/login/huggingface?_target_url=${encodeURIComponent(location.pathname)}`);
    },

    // Returns whether the page was opened by the maintainer's link or by signing in. The link has the token in
    // its URL fragment, which is never sent to a server. The token is removed from the address bar at once.
    wasOpenedForTab() {
      const signedIn = recall("signing-in");
      keep("signing-in", "");
      const token = new URLSearchParams(location.hash.slice(1)).get("gpu-dash-token");
      if (token) {
        link.remember(token);
        setTimeout(() => history.replaceState(history.state, "", location.pathname + location.search), 100);
      }
      return Boolean(token || signedIn);
    },

    async download(query, onProgress) {
      const pages = [];
      let after = null;
      do {
        const answer = await link.ask({ ...query, after });
        if (answer.text === undefined) throw new Error("Only a maintainer may export");
        pages.push(new Blob([answer.text]));
        onProgress(pages.length);
        after = answer.after;
      } while (after);
      const href = URL.createObjectURL(new Blob(pages, { type: "application/octet-stream" }));
      Object.assign(document.createElement("a"), { href, download: `gpu-dash-calls.${query.export}` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60000);
    },
  };
  return link;
}
