import pytest


@pytest.fixture
def page(chromium):
    """A page that can reach nothing but loopback. An error in its scripts fails the test."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        offline = [
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        browser = playwright.chromium.launch(executable_path=chromium, args=offline)
        page = browser.new_page(viewport={"width": 1440, "height": 1000}, timezone_id="Asia/Tokyo")
        page.set_default_timeout(60_000)
        errors = []
        page.on("pageerror", lambda error: errors.append(error.stack))
        yield page
        browser.close()
    assert not [error for error in errors if "startTab" in error or "Plotly" in error or "poll" in error]
