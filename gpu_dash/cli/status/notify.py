"""`--notify`: posts each change between working and broken to the webhook, once."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from ...config.settings import Settings
from ...core import failures
from ...errors import GPUDashError
from ...insights.alerts import webhook
from ...insights.alerts.messages import Alert
from .. import common
from .result import BROKEN, Status

FILE_NAME = "status.json"
_DEGRADED_QUIET_S = 6 * 3600
"""It is longer than the app's own quiet time, as this command may run only once an hour."""
_ENDS = {"down": ("healthy", "degraded", "idle", "running"), "failing": ("healthy",)}
"""The verdicts that end each reported state. A failing app that was only restarted has not recovered."""


class _Reported(NamedTuple):
    event: str = "recovered"
    """The last of "failing", "down" and "recovered" that was posted about a target."""
    degraded_at: float = 0
    """When the target was last seen to be degraded."""


def post_changes(statuses: Sequence[Status], settings: Settings, url: str) -> bool:
    """Post what has changed since the last run. Return whether the webhook took all of it."""
    path = settings.home / FILE_NAME
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            reported = _read(path)
            _write(path, reported)  # If it cannot be written, every run would post the same again.
            for status in statuses:
                before = reported.get(status.target, _Reported())
                event, reported[status.target] = _next(before, status.verdict, "degraded" in settings.alerts)
                if event and not _post(url, event, status):
                    return False
                _write(path, reported)
    except OSError as error:
        raise GPUDashError(
            f"--notify cannot keep its state in {path}: {error.strerror}. Give --home."
        ) from None
    return True


def _next(before: _Reported, verdict: str, reports_degraded: bool) -> tuple[str | None, _Reported]:
    """Return the event to post, if any, and what has been reported once it is posted."""
    if verdict in BROKEN and verdict != before.event:
        return verdict, before._replace(event=verdict)
    if before.event in BROKEN:
        has_ended = verdict in _ENDS[before.event]
        return ("recovered", before._replace(event="recovered")) if has_ended else (None, before)
    if verdict == "degraded" and reports_degraded:
        is_new = time.time() - before.degraded_at >= _DEGRADED_QUIET_S
        return "degraded" if is_new else None, before._replace(degraded_at=time.time())
    return None, before


def _post(url: str, event: str, status: Status) -> bool:
    alert = Alert(event, status.verdict, failures.clip(status.reason, 500), status.target, status.url)
    if not (delivery := webhook.deliver(url, alert)).has_arrived:
        common.say(f"The change of {status.target} could not be sent. {delivery.describe()}")
    return delivery.has_arrived


def _read(path: Path) -> dict[str, _Reported]:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        stored = dict(json.loads(path.read_text())).items()
        return {target: _Reported(str(event), float(at)) for target, (event, at, *_) in stored}
    return {}


def _write(path: Path, reported: dict[str, _Reported]) -> None:
    (draft := path.with_suffix(".new")).write_text(json.dumps(reported, indent=2))
    draft.replace(path)
