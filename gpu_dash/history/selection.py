"""Defines `Selection`: the calls that a page of the dashboard is about."""

from __future__ import annotations

from typing import NamedTuple

from ..core.records import CAUSED_BY_VISITOR

FAULTS = "failed"
"""As the `outcome` of a selection, this matches every failure that is not in `CAUSED_BY_VISITOR`."""
NOT_FAULTS = ("ok", *CAUSED_BY_VISITOR)


class Selection(NamedTuple):
    """The calls that started at or after `since` and before `until`. A filter that is `None` matches all."""

    since: float
    until: float
    function: str | None = None
    outcome: str | None = None
    """An outcome, which may be one that only a later version knows, or `FAULTS`."""

    def filters_as_sql(self) -> tuple[str, dict[str, object]]:
        """Return a condition on the columns `function` and `outcome`, and its parameters."""
        conditions = ["1" if self.function is None else "function = :function"]
        if self.outcome is not None:
            is_fault = f"outcome NOT IN {NOT_FAULTS!r}"
            conditions.append(is_fault if self.outcome == FAULTS else "outcome = :outcome")
        return " AND ".join(conditions), {"function": self.function, "outcome": self.outcome}
