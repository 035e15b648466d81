import gradio as gr
import pytest
from support.stats import OWN_PAGE, TOKEN

from gpu_dash import stats_tab


@pytest.fixture(scope="module")
def window(chromium):
    """A browser window with a mouse and a touch screen, which can reach nothing but loopback.

    It lasts for one module, because Playwright keeps an event loop running, and `asyncio.run` refuses that.
    """
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=offline)
        window = browser.new_context(
            viewport={"width": 1440, "height": 1000}, timezone_id="Asia/Tokyo", has_touch=True
        )
        window.new_page()  # The window would close with its last page, and a new one takes a second of CPU.
        yield window
        browser.close()


@pytest.fixture
def page(window, launch):
    """A new page. An error in the dashboard's scripts fails the test.

    It closes before the apps of `launch`, which would wait for its connections.
    """
    page = window.new_page()
    page.set_default_timeout(60_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error.stack))
    yield page
    page.close()
    window.clear_cookies()  # Other storage is kept by port, and each app has its own.
    assert not [error for error in errors if "/gpu-dash/" in error or "AsyncFunction" in error]


@pytest.fixture
def serve(launch, monkeypatch):
    """Give a function that serves an app with a Stats tab, which TOKEN opens, and returns its URL."""
    monkeypatch.setenv("GPU_DASH_TOKEN", TOKEN)

    def serve(**options):
        with gr.Blocks() as demo:
            with gr.Tab("Demo"):
                gr.Markdown("Hello")
            stats_tab(**options)
        return launch(demo)

    return serve


@pytest.fixture
def visit(serve, manager, page):
    """Give a function that opens the page of its own as a maintainer, with a query string."""
    url = serve()
    return lambda query="": page.goto(f"{url}{OWN_PAGE}?{query}#gpu-dash-token={TOKEN}")
