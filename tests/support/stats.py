"""Reading the dashboard: in this process, over HTTP or in a browser."""

import asyncio
import html
import json
import re

import httpx

from gpu_dash import Settings
from gpu_dash.dashboard import live
from gpu_dash.dashboard.api import Dashboard
from gpu_dash.dashboard.auth import Authorizer
from gpu_dash.dashboard.sources import RunningApp

OWN_PAGE = "gradio_api/gpu-dash/"
TOKEN = "sesame"


def dashboard_for(manager):
    """Return a new public dashboard, which has cached nothing, and which TOKEN opens."""
    return Dashboard(RunningApp(manager._engine), Authorizer(Settings(token=TOKEN), public=True))


def act(dashboard, action="view", token=TOKEN, **body):
    """Run an action with no server. Return its answer, with its `status`."""
    status, answer = asyncio.run(dashboard.act(action, body | {"token": token}, None))
    return json.loads(json.dumps(answer, allow_nan=False)) | {"status": status}


def draw(manager, query="", **body):
    """Return the HTML of each part that a maintainer sees, drawn afresh. With `token=""`, a public viewer."""
    parts = parts_of(act(dashboard_for(manager), query=query, **body))
    assert "could not be drawn" not in "".join(parts.values())
    return parts


def running_calls(manager):
    """Return the words of the panel "Running and waiting"."""
    return words(live.running(RunningApp(manager._engine), is_maintainer=False))


def parts_of(answer):
    return {name: part["html"] for name, part in answer["parts"].items()}


def post(url, action="view", body=None, **options):
    """Run an action over HTTP, as any client could. Return its answer, with its `status`."""
    response = httpx.post(
        f"{url}{OWN_PAGE}actions/{action}", content=json.dumps(body or {}), timeout=30, **options
    )
    return response.json() | {"status": response.status_code}


def words(markup):
    text = re.sub("<[^>]*>", " ", re.sub(r"data-chart='[^']*'", "", markup))
    return " ".join(html.unescape(text).split())


def charts(markup):
    """Return the data of each chart in some HTML, by its label."""
    found = re.findall(r"""data-label="([^"]*)" data-chart='([^']*)'""", markup)
    return {html.unescape(label): json.loads(data) for label, data in found}


def totals(chart):
    return {series["name"]: sum(filter(None, series["values"])) for series in chart["series"]}


def link(markup, text):
    """Return the query of the first link whose words begin with `text`."""
    links = re.findall(r'<a [^>]*?href="([^"]*)"[^>]*>(.*?)</a>', markup, re.DOTALL)
    return next(html.unescape(href) for href, content in links if words(content).startswith(text))


def call_ids(markup):
    return re.findall(r'<tr data-key="(\w+)" class="call', markup)


# In a browser


def open_tab(page, name="Stats"):
    page.get_by_role("tab", name=name).click()


def go_to(page, title):
    page.get_by_role("navigation", name="Stats pages").get_by_role("link", name=title).click()


def row(page, function):
    return page.locator("tr.call", has=page.get_by_text(function, exact=True))


def tile(page, title):
    return page.locator(".tile", has=page.get_by_text(title, exact=True)).locator("b")


def drawn_chart(page, label):
    """Wait until Plotly has drawn a chart, and return the chart's element."""
    chart = page.locator(f'gpu-dash-chart[data-label="{label}"]')
    chart.locator(".trace").first.wait_for(state="attached")
    return chart


def chart_data(page, label):
    return json.loads(drawn_chart(page, label).get_attribute("data-chart"))
