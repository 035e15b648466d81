"""Defines `Selection`: the calls that a page of the dashboard is about."""

from __future__ import annotations

from typing import NamedTuple

FAULTS = "failed"
"""As the `outcome` of a selection, this matches every failure that is not in `CAUSED_BY_VISITOR`."""


class Selection(NamedTuple):
    """The calls that started at or after `since` and before `until`. A filter that is `None` matches all."""

    since: float
    until: float
    function: str | None = None
    outcome: str | None = None
    """An outcome, which may be one that only a later version knows, or `FAULTS`."""
