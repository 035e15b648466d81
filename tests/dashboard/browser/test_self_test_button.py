"""The self-test's button, on the page of its own and inside a stand-in for the Hub's page."""

import gradio as gr
import httpx
import pytest
from playwright.sync_api import expect
from support.stats import TOKEN, go_to, open_tab

from gpu_dash import GPUResourceManager, Settings, stats_tab

pytestmark = pytest.mark.browser

HUB_PAGE = f"""
<iframe src="https://me-demo.hf.space/#gpu-dash-token={TOKEN}" width="1400" height="950"></iframe>
<script>
  addEventListener("message", ({{ data, source, origin, ports }}) => {{
    if (data === "supports-zerogpu-headers") source.postMessage(data, origin);
    if (data === "zerogpu-headers") ports[0].postMessage({{ "X-IP-Token": "of-the-maintainer" }});
  }});
</script>
"""


def test_the_button_gives_a_report_which_outlasts_a_reload(page, visit):
    visit("page=settings")

    page.get_by_role("button", name="Run the self-test").dblclick()

    expect(page.locator(".self-test [role=status]")).to_contain_text("3 passed, 2 skipped.")
    expect(page.locator(".notice")).to_be_hidden()
    page.reload()
    expect(page.locator('[data-key="report"]')).to_contain_text("GPU_DASH_ARCHIVE_DIR is not set.")


def test_inside_the_hubs_page_it_sends_the_same_token_as_gradios_own_events(page, launch):
    manager = GPUResourceManager(False, settings=Settings(token=TOKEN))
    with gr.Blocks() as demo:
        with gr.Tab("Demo"):
            gr.Button("Go").click(lambda: None)
        stats_tab(manager=manager)
    url, tokens = launch(demo), {}

    def proxy(route):
        request = route.request
        path = request.url.removeprefix("https://me-demo.hf.space/")
        tokens[path.partition("?")[0].rpartition("/")[2]] = request.headers.get("x-ip-token")
        if "heartbeat" in path or "queue/data" in path:  # These streams would not end.
            return route.abort()
        forwarded = {"x-forwarded-host": "me-demo.hf.space", "x-forwarded-proto": "https"}
        answer = httpx.request(
            request.method, url + path, headers=request.headers | forwarded, content=request.post_data_buffer
        )
        route.fulfill(
            status=answer.status_code, content_type=answer.headers["content-type"], body=answer.content
        )

    page.route(
        "https://huggingface.co/**", lambda route: route.fulfill(body=HUB_PAGE, content_type="text/html")
    )
    page.route("https://me-demo.hf.space/**", proxy)
    page.goto("https://huggingface.co/spaces/me/demo")
    space = page.frame_locator("iframe")
    go_to(space, "Settings")
    space.get_by_role("button", name="Run the self-test").click()
    expect(space.locator('[data-key="report"]')).to_be_visible()
    open_tab(space, "Demo")
    with page.expect_response("**/queue/join*"):
        space.get_by_role("button", name="Go", exact=True).click()
    page.unroute_all(behavior="ignoreErrors")

    assert tokens["self_test"] == tokens["join"] == "of-the-maintainer" and tokens["view"] is None
    assert manager._engine.self_test._has_hub_token
