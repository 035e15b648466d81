"""Reaching for a private name of another library, which its next release may move."""

from __future__ import annotations

import functools
import importlib
import logging
from typing import Any

log = logging.getLogger("gpu_dash")


def private_name(module: str, path: str, feature: str) -> Any:
    """The object at a dotted `path` in `module`; or `None`, with one warning that `feature` is lost."""
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        warn_missing(f"{module}.{path}", feature)
        return None


@functools.cache
def warn_missing(name: str, feature: str) -> None:
    log.warning("gpu_dash goes without %s, as the installed release has no %s.", feature, name)
