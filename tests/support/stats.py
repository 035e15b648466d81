"""Finding things in the Stats tab, in a browser."""


def open_tab(page, name="Stats"):
    page.get_by_role("tab", name=name).click()


def row(page, function):
    return page.locator(".gd-call", has=page.get_by_title(function, exact=True))


def wait_for_chart(page, chart, condition):
    """`condition` is JavaScript about `traces`, which Plotly has drawn."""
    page.wait_for_function(
        f"""() => {{
            const element = document.querySelector('[data-chart="{chart}"]'), traces = element?.data;
            return traces && element.querySelector('.trace') && ({condition});
        }}"""
    )
