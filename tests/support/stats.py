"""Finding things in the Stats tab, in a browser or over HTTP."""

import html
import re

import httpx


def asker(demo, url):
    """A way to call the tab's handler by its index, as any client could."""
    (index,) = (i for i, fn in demo.fns.items() if str(fn.api_name).startswith("gpu_dash_"))

    def ask(query=None, **options):
        response = httpx.post(
            f"{url}gradio_api/run/predict", json={"fn_index": index, "data": [query]}, timeout=30, **options
        )
        return response.raise_for_status().json()["data"][0]

    return ask


def words(panel):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", panel)).split())


def open_tab(page, name="Stats"):
    page.get_by_role("tab", name=name).click()


def row(page, function):
    return page.locator(".gd-call", has=page.get_by_title(function, exact=True))


def wait_for_chart(page, chart, condition):
    """`condition` is JavaScript about `traces`, which are drawn only near the screen."""
    page.locator(f'[data-chart="{chart}"]').scroll_into_view_if_needed()
    page.wait_for_function(
        f"""() => {{
            const element = document.querySelector('[data-chart="{chart}"]'), traces = element?.data;
            return traces && element.querySelector('.trace') && ({condition});
        }}"""
    )
