"""`--notify`: posts each change between working and broken to the webhook, once."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from ...config.settings import Settings
from ...core import failures
from ...errors import GPUDashError
from ...insights.alerts import webhook
from ...insights.alerts.messages import Alert
from .. import common
from .result import BROKEN, Status

FILE_NAME = "status.json"
_ENDS = {"down": ("healthy", "degraded", "idle", "running"), "failing": ("healthy",)}
"""The verdicts that end each reported state. A failing app that was only restarted has not recovered."""


def post_changes(statuses: Sequence[Status], settings: Settings, url: str) -> bool:
    """Post what has changed since the last run. Return whether the webhook took all of it."""
    path = settings.home / FILE_NAME
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            reported = _read(path)
            _write(path, reported)  # If it cannot be written, every run would post the same again.
            for status in statuses:
                if event := _event(
                    reported.get(status.target), status.verdict, "degraded" in settings.alerts
                ):
                    if not _post(url, event, status):
                        return False
                    reported[status.target] = event
                elif reported.get(status.target) == "degraded" and status.verdict == "healthy":
                    del reported[status.target]
                _write(path, reported)
    except OSError as error:
        raise GPUDashError(
            f"--notify cannot keep its state in {path}: {error.strerror}. Give --home."
        ) from None
    return True


def _event(reported: str | None, verdict: str, reports_degraded: bool) -> str | None:
    if verdict in BROKEN:
        return None if verdict == reported else verdict
    if reported in BROKEN:
        return "recovered" if verdict in _ENDS[reported] else None
    return verdict if verdict == "degraded" != reported and reports_degraded else None


def _post(url: str, event: str, status: Status) -> bool:
    alert = Alert(event, status.verdict, failures.clip(status.reason, 500), status.target, status.url)
    if not (delivery := webhook.deliver(url, alert)).has_arrived:
        common.say(f"The change of {status.target} could not be sent. {delivery.describe()}")
    return delivery.has_arrived


def _read(path: Path) -> dict[str, str]:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return {target: str(event) for target, event in dict(json.loads(path.read_text())).items()}
    return {}


def _write(path: Path, reported: dict[str, str]) -> None:
    (draft := path.with_suffix(".new")).write_text(json.dumps(reported, indent=2))
    draft.replace(path)
