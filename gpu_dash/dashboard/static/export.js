// Downloads the selected calls as one file. The server sends them a page at a time.

import { create } from "./dom.js";

const exporting = new WeakSet();

export async function exportCalls(dashboard, format) {
  if (exporting.has(dashboard)) return;
  exporting.add(dashboard);
  try {
    const { pages, calls, isPartial } = await fetchPages(dashboard, format);
    const href = URL.createObjectURL(new Blob(pages, { type: "application/octet-stream" }));
    create("a", { href, download: `gpu-dash-calls${isPartial ? "-partial" : ""}.${format}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
    const partial = "The export is partial, because older history is still being restored from the archive.";
    dashboard.say(
      `Exported ${calls.toLocaleString("en")} ${calls === 1 ? "call" : "calls"}. ${isPartial ? partial : ""}`,
    );
  } catch (error) {
    dashboard.say(`The export failed. ${error.message}`);
  } finally {
    exporting.delete(dashboard);
  }
}

async function fetchPages(dashboard, format) {
  const first = new URLSearchParams(dashboard.query);
  first.delete("after");
  const result = { pages: [], calls: 0, isPartial: false };
  for (let query = `${first}`; query !== null; ) {
    dashboard.say(`Exporting. Calls so far: ${result.calls.toLocaleString("en")}.`);
    const answer = await dashboard.server.ask("export", { query, format });
    if (answer.text === undefined) throw new Error(answer.error ?? "Only a maintainer may export.");
    result.pages.push(new Blob([answer.text]));
    result.calls += answer.calls;
    result.isPartial ||= answer.is_partial;
    query = answer.next;
  }
  return result;
}
