import pytest


@pytest.fixture(scope="module")
def browser(chromium):
    """A browser that can reach nothing but loopback.

    It lasts for one module, because Playwright keeps an event loop running, and `asyncio.run` refuses that.
    """
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*offline, "--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser, launch):
    """A page with its own cookies and storage. An error in the tab's scripts fails the test.

    It closes before the apps of `launch`, which would wait for its connections.
    """
    page = browser.new_page(viewport={"width": 1440, "height": 1000}, timezone_id="Asia/Tokyo")
    page.set_default_timeout(60_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error.stack))
    yield page
    page.context.close()
    assert not [error for error in errors if "startTab" in error or "Plotly" in error or "poll" in error]
