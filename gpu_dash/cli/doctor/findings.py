"""One thing that is amiss, and its cure."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["problem", "warning", "note"]
    """Only a problem makes the command fail."""
    text: str
    cure: str
