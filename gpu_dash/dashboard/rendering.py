"""Renders the dashboard's Jinja2 templates. They escape every value, so text always stays text."""

from __future__ import annotations

import functools
import json
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from ..core.records import OUTCOMES, TURNED_AWAY
from ..history.database import StoreClosed
from ..history.rows import held_s, whole_wait_s
from ..history.selection import FAULTS
from ..insights import cures
from ..insights.advice import items
from ..insights.explain import inputs, lines
from . import formatting, tracebacks

log = logging.getLogger("gpu_dash")

_logged_errors: set[str] = set()


class Unavailable(Exception):
    """A panel has nothing to show now. The message says why, and is shown in the panel's place."""


def render(template: str, **values: Any) -> str:
    return _environment.get_template(template).render(values)


def guarded(caller: Callable[[], str]) -> str:
    """Return the HTML that `caller` draws, or a note if it raises, so that the rest of the page works."""
    try:
        return caller()
    except Unavailable as reason:
        note = str(reason)
    except StoreClosed:
        note = "History has just moved to a new file. This will appear at the next refresh."
    except Exception as error:
        note = "This could not be drawn. The app's log says why."
        if (kind := type(error).__name__) not in _logged_errors:
            _logged_errors.add(kind)
            log.exception("A part of the dashboard could not be drawn.")
    return Markup('<p class="empty">{}</p>').format(note)


_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
_environment.filters |= formatting.FILTERS | {
    "as_json": functools.partial(json.dumps, ensure_ascii=False),
    "figure": inputs.number,
    "held_s": held_s,
    "traceback_parts": tracebacks.parts,
    "whole_wait_s": whole_wait_s,
    "runs": items.runs,
}
_environment.tests["infinite"] = math.isinf
_environment.globals |= {
    "guarded": guarded,
    "flame_graph": lines.flame_graph,
    "time_by_line": lines.time_by_line,
    "time_by_phase": lines.time_by_phase,
    "what_to_try": cures.what_to_try,
    "DASH": formatting.DASH,
    "FAULTS": FAULTS,
    "OUTCOMES": OUTCOMES,
    "TIER_NAMES": items.TIER_NAMES,
    "TURNED_AWAY": TURNED_AWAY,
}
