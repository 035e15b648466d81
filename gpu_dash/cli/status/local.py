"""Finds the status of the app in this folder: from the app if it is served, and else from its history."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
import re
import time
from pathlib import Path

from ...config import per_function
from ...config.settings import Settings
from ...core.records import CallDetails
from ...dashboard import address, status
from ...dashboard.sources import StoredHistory
from ...devices.base import Reading
from ...history import Store, paths
from ...insights import health
from ...insights.alerts import recovery
from ...insights.ended_calls import MAX_CALLS, EndedCalls
from .. import common
from . import app
from .result import Status


def space_of_folder(settings: Settings, emulated: bool) -> str | None:
    """Return the Space that this folder is a clone of, unless the app has a history here."""
    if not any(path and path.exists() for path in paths.store_and_archive(settings, emulated)):
        with contextlib.suppress(OSError):
            config = Path(".git/config").read_text(errors="replace")
            if remote := re.search(r"(?:huggingface|hf)\.co[:/]spaces/([\w.-]+/[\w.-]+)", config):
                return remote[1].removesuffix(".git")
    return None


def find_status(arguments: argparse.Namespace, settings: Settings) -> Status:
    target, served = str(Path.cwd()), address.read(settings, arguments.emulated)
    if served is not None and served.is_running:
        return app.App(target, served.url, lambda: app.Token(_token(settings))).ask(with_details=True)
    with common.open_history(arguments) as (_, stored):
        details = status.details(StoredHistory(stored, settings, arguments.emulated))
        if served is not None and served.at >= stored.store.last_start():
            return Status(target, "down", f"It is no longer running at {served.url}.", details=details)
        state = _last_state(stored.store, settings)
    verdict = state.verdict()
    reason = f"By its stored history: {verdict.reason}"
    return Status(target, verdict.word, reason, details=details, evidence=recovery.evidence(state))


def _token(settings: Settings) -> str | None:
    with contextlib.suppress(OSError):
        return settings.token or (settings.home / "token").read_text(errors="replace").strip()
    return None


def _last_state(store: Store, settings: Settings) -> health.State:
    """Return what the calls since the app's last start show. Any stored function may still exist."""
    ended = EndedCalls()
    for call in reversed(store.latest_calls(MAX_CALLS, since=store.last_start())):
        details = CallDetails()
        vars(details).update({field.name: getattr(call, field.name) for field in dataclasses.fields(details)})
        ended.add(call, details, not call.left_out)
    snapshot = ended.snapshot(
        lambda name: per_function.overrides_for(settings.functions, name).get("in_verdict") is False
    )
    functions = [name for (name,) in store.query("SELECT DISTINCT function FROM kinds")]
    return health.State(snapshot, [], math.inf, Reading("cpu", ""), time.time(), functions)
