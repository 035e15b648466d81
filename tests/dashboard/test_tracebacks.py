"""A call's page shows the whole of the app's failing statement, and makes it stand out from libraries."""

import html
import re
from contextlib import suppress

import packaging.version
from support.stats import draw

from gpu_dash import zerogpu_decorator


def parse(text):
    return packaging.version.Version(
        # A token in the code, hf_aaaaaaaaaaaaaaaaaaaaaaaa, is removed.
        version=f"<i>{text}",
    )


def test_the_apps_frame_is_bold_and_whole_and_a_librarys_path_is_short(manager):
    with suppress(ValueError):
        zerogpu_decorator(parse)("x")
    (record,) = manager.recent_calls()

    shown = re.search(r'class="traceback".*?>(.*?)</pre>', draw(manager, f"call={record.id}")["page"], re.S)[
        1
    ]

    (own,) = map(html.unescape, re.findall("<b>(.*?)</b>", shown, re.S))
    assert "in parse\n    return packaging.version.Version(" in own and "<i>" not in shown
    assert '\n        version=f"<i>{text}",\n    )' in own
    assert 'File "…/packaging/version.py"' in html.unescape(shown) and "hf_a" not in record.traceback
    whole = html.unescape(re.sub("</?b>", "", shown))
    assert whole == re.sub('"[^"]*-packages', '"…', record.traceback)
