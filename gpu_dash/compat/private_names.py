"""Reaching for a private name of another library, which its next release may move."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
from collections.abc import Iterator
from typing import Any

log = logging.getLogger("gpu_dash")

_lost: set[str] = set()


def private_name(module: str, path: str, feature: str) -> Any:
    """The object at a dotted `path` in `module`; or `None`, with one warning that `feature` is lost."""
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except Exception:  # Importing a module runs its code, which can raise anything.
        warn_missing(f"{module}.{path}", feature)
        return None


@functools.cache
def warn_missing(name: str, feature: str) -> None:
    log.warning("gpu_dash goes without %s, as the installed release has no %s.", feature, name)


@contextlib.contextmanager
def optional(feature: str) -> Iterator[None]:
    """Leave the block if it raises, and warn once that `feature` is lost.

    A private name that is still there may take other arguments, or give another type of value.
    """
    try:
        yield
    except Exception as error:
        if feature not in _lost:
            _lost.add(feature)
            log.warning("gpu_dash goes without %s, as the installed release raised %r.", feature, error)
