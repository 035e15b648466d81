// The button that starts the self-test. The Settings page then shows its progress and its report.

const HUB = "https://huggingface.co";
const HUB_WAIT_MS = 2000;

let isStarting = false;

export async function startSelfTest(dashboard, button) {
  if (isStarting || button.ariaDisabled === "true") return;
  isStarting = true;
  const headers = await hubHeaders();
  const answer = await dashboard.server
    .ask("self_test", { has_hub_token: new Headers(headers).has("x-ip-token") }, headers)
    .catch((error) => ({ error: error.message }));
  dashboard.say(answer.error ?? (answer.isRefused ? "Only a maintainer may run the self-test." : ""));
  await dashboard.refresh();
  isStarting = false;
}

// Asks the Hub's page, which holds a Space in an iframe, for the signed-in user's ZeroGPU token. Gradio's client
// does this for each event, and sets the flag once that page has said that it will answer.
function hubHeaders() {
  if (!window.supports_zerogpu_headers) return {};
  return new Promise((resolve) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = ({ data }) => resolve(data ?? {});
    setTimeout(() => resolve({}), HUB_WAIT_MS);
    window.parent.postMessage("zerogpu-headers", HUB, [port2]);
  });
}
