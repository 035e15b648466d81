"""Takes the app's fingerprint: the facts that decide how its calls behave. Their hash is the deploy's id.

A fact's name is its kind, then a space and its subject if the kind has several, as in "package torch".
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ...config import paste, per_function, sources
from ...config.settings import Settings, parse_value
from ...core.text import clip, without_tokens
from ...history.events.recorder import EventRecorder
from . import app_code, hub_models, packages

Facts = dict[str, str]

_FOLDER_SETTINGS = ("home", "archive_dir")
"""These say where history is kept, which may differ between the replicas of one deploy."""
_DIGITS_WITHOUT_MODELS = 8

log = logging.getLogger("gpu_dash")


def record_soon(events: EventRecorder, settings: Settings, gpu_names: Callable[[], list[str] | None]) -> None:
    """Take the fingerprint on a new thread, and give it to `events`."""
    started_at, modules = time.time(), list(sys.modules.values())

    def record() -> None:
        facts = take(modules, settings, gpu_names)
        events.set_deploy(deploy_id(facts), facts, started_at)

    with contextlib.suppress(RuntimeError):  # No thread can be started.
        threading.Thread(target=record, name="gpu-dash-fingerprint", daemon=True).start()
        events.expect_deploy()


def deploy_id(facts: Facts) -> str:
    """Return 12 digits. The last 4 stand for the models, and the others for the rest of the facts."""
    models = _models_in(facts)
    return digest(dict(facts.items() - models.items()))[:_DIGITS_WITHOUT_MODELS] + digest(models)[:4]


def digest(facts: Facts) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]


def differ_only_in_models(one_id: str, other_id: str) -> bool:
    return one_id[:_DIGITS_WITHOUT_MODELS] == other_id[:_DIGITS_WITHOUT_MODELS]


def _models_in(facts: Facts) -> Facts:
    return {name: value for name, value in facts.items() if name.startswith("model ")}


def may_have_same_models(one: Facts, other: Facts) -> bool:
    """Return whether one start has all the models of the other. That one may have loaded the rest later."""
    fewer, more = sorted((_models_in(one), _models_in(other)), key=len)
    return fewer.items() <= more.items()


def take(modules: Sequence[object], settings: Settings, gpu_names: Callable[[], list[str] | None]) -> Facts:
    """Return the facts about the running app. A kind of fact that cannot be read is left out."""
    app_globals = app_code.app_globals(modules)
    main = next((file for file, names in app_globals.items() if names.get("__name__") == "__main__"), None)
    readers: dict[str, Callable[[], Facts]] = {
        "model": lambda: hub_models.revisions(app_globals.values()),
        "file": lambda: app_code.hash_files(list(app_globals)),
        "commit": lambda: {"": app_code.commit(main.parent if main else Path.cwd()) or ""},
        "package": packages.installed,
        "python": lambda: {"": platform.python_version()},
        "gpu": lambda: {"": _describe_gpus(gpu_names() or [])},
        "hardware": lambda: {"": os.environ.get("ACCELERATOR", "")},
        "setting": lambda: _changed_settings(settings),
    }
    facts = {}
    for kind, read in readers.items():
        try:
            for subject, value in read().items():
                if value:
                    facts[clip(f"{kind} {subject}".strip())] = clip(without_tokens(value))
        except Exception:
            log.debug("The fingerprint lacks its facts of the kind %r.", kind, exc_info=True)
    return facts


def _describe_gpus(names: list[str]) -> str:
    counts = {name: names.count(name) for name in sorted(names)}
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in counts.items())


def _changed_settings(settings: Settings) -> Facts:
    """Return the settings that differ from their defaults, without the secrets."""
    changed = {
        f"functions.{function}.{key}": paste.as_text(limit)
        for (function, key), limit in per_function.list_limits(settings.functions).items()
    }
    for field in dataclasses.fields(settings):
        if field.repr and field.name not in (*_FOLDER_SETTINGS, "functions"):
            value = getattr(settings, field.name)
            if value != parse_value(field.name, sources.RawValue(None, "", "")):
                changed[field.name] = paste.as_text(value)
    return changed
