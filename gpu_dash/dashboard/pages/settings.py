"""The Settings page: each value in force, where it comes from, and a form to change it."""

from __future__ import annotations

from ...config import paste, per_function, sources
from ...config.settings import ALERTS
from ...runtime import lockouts, settings_report
from ..rendering import Unavailable, render
from ..sources import DataSource
from ..view import View


def is_offered(source: DataSource) -> bool:
    return source.engine is not None


def draw(view: View) -> str:
    if (engine := view.source.engine) is None:
        raise Unavailable("No app is running, so there are no settings to change.")
    return render(
        "pages/settings.html",
        rows=settings_report.setting_rows(engine),
        functions=settings_report.function_rows(engine),
        function_keys=per_function.PARSERS,
        lockouts=lockouts.lockout_warnings(engine),
        lines=paste.lines_for(engine.settings),
        file_name=sources.FILE_NAME,
        self_test=engine.self_test,
        on_zerogpu=engine.on_zerogpu,
        outbox=engine.outbox,
        alerts=engine.settings.alerts,
        other_alerts=[name for name in ALERTS if name not in engine.settings.alerts],
    )
