"""Safe access to the private names of other libraries, which any new release may move or change."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
from collections.abc import Iterator
from typing import Any

log = logging.getLogger("gpu_dash")

_lost_features: set[str] = set()


def lost_features() -> list[str]:
    """Return the features that have been turned off in this process."""
    return sorted(_lost_features.copy())


def private_name(module: str, path: str, feature: str) -> Any:
    """Return the object at a dotted `path` in `module`. If it is missing, warn once and return `None`."""
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except Exception:  # Importing a module runs its code, which can raise anything.
        warn_missing(f"{module}.{path}", feature)
        return None


@functools.cache
def warn_missing(name: str, feature: str) -> None:
    _lost_features.add(feature)
    log.warning("gpu_dash runs without %s, because the installed release has no %s.", feature, name)


@contextlib.contextmanager
def optional(feature: str) -> Iterator[None]:
    """Suppress an exception in the block, and warn once that `feature` is not available.

    This is for a private name that still exists, but may take other arguments or return another type.
    """
    try:
        yield
    except Exception as error:
        if feature not in _lost_features:
            _lost_features.add(feature)
            log.warning("gpu_dash runs without %s, because the installed release raised %r.", feature, error)
