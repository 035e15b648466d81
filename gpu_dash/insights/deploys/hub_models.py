"""Finds the Hub models that the app has loaded, and their revisions. It reads only memory and the cache."""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any

from ...core import environment
from ...history import paths

_SNAPSHOT = re.compile(r"models--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})")
_REPO = re.compile(r"(?:[\w.-]+/)?[\w.-]+")
_NAME_FIELDS = ("name_or_path", "_name_or_path", "hf_hub_id", "repo_id")
"""Where transformers, diffusers, timm and others keep the name that a model was loaded by."""
_NOT_SEARCHED = ("gradio", "gpu_dash", "fastapi", "starlette", "logging")
_MAX_DEPTH = 6
_MAX_ITEMS = 200
_MAX_OBJECTS = 20_000
_MAX_PATH = 1000


def revisions(app_globals: Iterable[dict[str, Any]]) -> dict[str, str]:
    """Return the commit of each loaded model, by its name on the Hub."""
    if (constants := sys.modules.get("huggingface_hub.constants")) is None:
        return {}
    cache, names, found = Path(constants.HF_HUB_CACHE), set[str](), {}
    for field, text in _texts_in(app_globals):
        if snapshot := _SNAPSHOT.search(text):
            found[snapshot[1].replace("--", "/")] = snapshot[2]
        elif field in _NAME_FIELDS and _REPO.fullmatch(text):
            names.add(text)
    with contextlib.suppress(OSError):
        # A Space's disk is wiped at each start, so its cache has only what this app has loaded.
        if environment.is_space() and not paths.outlasts_restarts(cache):
            names |= {
                path.name.removeprefix("models--").replace("--", "/") for path in cache.glob("models--*")
            }
    for name in names - found.keys():
        with contextlib.suppress(OSError, ValueError):
            found[name] = _cached_revision(cache / f"models--{name.replace('/', '--')}")
    return found


def _cached_revision(repo: Path) -> str:
    """Return the commit of `main` at its last load. If `main` was never loaded, return the newest one."""
    if (main := repo / "refs/main").exists():
        return main.read_text().strip()
    return max((repo / "snapshots").iterdir(), key=lambda path: path.stat().st_mtime).name


def _texts_in(app_globals: Iterable[dict[str, Any]]) -> Iterator[tuple[object, str]]:
    """Yield each short text that the app's variables lead to, with the key or attribute that holds it.

    Objects are read through their `__dict__` alone, so that none of their own code runs.
    """
    waiting = deque(
        (name, value, 0) for names in app_globals for name, value in list(names.items()) if name[:2] != "__"
    )
    seen: dict[int, object] = {}
    while waiting and len(seen) < _MAX_OBJECTS:
        field, value, depth = waiting.popleft()
        if issubclass(type(value), str | PurePath):
            if len(text := str(value)) < _MAX_PATH:
                yield field, text
        elif depth < _MAX_DEPTH and id(value) not in seen:
            with contextlib.suppress(RuntimeError):  # Another thread has changed it.
                if contents := _contents(value):
                    seen[id(value)] = value
                    waiting.extend((key, item, depth + 1) for key, item in contents)


def _contents(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return list(itertools.islice(dict.items(value), _MAX_ITEMS))
    if kind is list or kind is tuple:
        return list(enumerate(value[:_MAX_ITEMS]))
    if issubclass(kind, type | ModuleType | FunctionType) or str(kind.__module__).startswith(_NOT_SEARCHED):
        return []
    try:
        return list(object.__getattribute__(value, "__dict__").items())
    except (AttributeError, TypeError):
        return []
