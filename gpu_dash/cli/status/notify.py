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
from ...core.text import clip
from ...errors import GPUDashError
from ...insights.alerts import webhook
from ...insights.alerts.messages import Alert
from .. import common
from .result import Status

_FILE_NAME = "status.json"
_DEGRADED_QUIET_S = 6 * 3600
"""It is longer than the app's own quiet time, as this command may run only once an hour."""
_RUNNING = ("healthy", "degraded", "idle", "running")


class _Reported(NamedTuple):
    """What has been posted about a target, and has not been taken back."""

    is_down: bool = False
    is_failing: bool = False
    functions: tuple[str, ...] = ()
    """The functions that were failing, and have not been seen to work since."""
    degraded_at: float = 0
    """When the target was last seen to be degraded."""


def post_changes(statuses: Sequence[Status], settings: Settings, url: str) -> bool:
    """Post what has changed since the last run. Return whether the webhook took all of it."""
    path, has_all_arrived = settings.home / _FILE_NAME, True
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            reported = _read(path)
            _write(path, reported)  # If it cannot be written, every run would post the same again.
            for status in statuses:
                before = reported.get(status.target, _Reported())
                event, after = _next(before, status, "degraded" in settings.alerts)
                if event and not (delivery := _post(url, event, status)).has_arrived:
                    has_all_arrived = False
                    if delivery.is_worth_retrying:
                        break  # The webhook is unreachable or busy, so the rest would wait in vain.
                    after = after if delivery.may_have_arrived else before
                reported[status.target] = after
                _write(path, reported)
    except OSError as error:
        raise GPUDashError(
            f"--notify cannot keep its state in {path}: {error.strerror}. Give --home."
        ) from None
    return has_all_arrived


def _next(before: _Reported, status: Status, reports_degraded: bool) -> tuple[str | None, _Reported]:
    """Return the event to post, if any, and what has been reported once it is posted."""
    verdict, evidence = status.verdict, status.evidence
    if verdict == "down":
        return None if before.is_down else "down", before._replace(is_down=True)
    if evidence is not None:
        before = before._replace(
            functions=tuple(name for name in before.functions if name in evidence.unproven)
        )
    if verdict == "failing":
        functions = tuple(sorted({*before.functions, *(evidence.failing if evidence else ())}))
        is_news = before.is_down or not before.is_failing or len(functions) > len(before.functions)
        return "failing" if is_news else None, _Reported(False, True, functions, before.degraded_at)
    if verdict not in _RUNNING:
        return None, before
    if before.is_failing:
        has_recovered = evidence.shows_recovery_of(before.functions) if evidence else verdict == "healthy"
    else:
        has_recovered = before.is_down and verdict != "degraded"
    if has_recovered:
        return "recovered", _Reported(degraded_at=before.degraded_at)
    if before.is_down:
        return "up", before._replace(is_down=False)
    if verdict == "degraded" and reports_degraded and not before.is_failing:
        is_new = time.time() - before.degraded_at >= _DEGRADED_QUIET_S
        return "degraded" if is_new else None, before._replace(degraded_at=time.time())
    return None, before


def _post(url: str, event: str, status: Status) -> webhook.Delivery:
    alert = Alert(event, status.verdict, clip(status.reason, 500), status.target, status.url)
    if not (delivery := webhook.deliver(url, alert)).has_arrived:
        result = "may not have arrived" if delivery.may_have_arrived else "could not be sent"
        common.say(f"The change of {status.target} {result}. {delivery.describe()}")
    return delivery


def _read(path: Path) -> dict[str, _Reported]:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return {
            target: _Reported(bool(is_down), bool(is_failing), tuple(map(str, functions)), float(at))
            for target, (is_down, is_failing, functions, at, *_) in dict(json.loads(path.read_text())).items()
        }
    return {}


def _write(path: Path, reported: dict[str, _Reported]) -> None:
    (draft := path.with_suffix(".new")).write_text(json.dumps(reported, indent=2))
    draft.replace(path)
