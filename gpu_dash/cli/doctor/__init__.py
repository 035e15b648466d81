"""`gpu-dash doctor` and its checks. Each check yields `Finding` objects."""

from __future__ import annotations

from typing import Literal, NamedTuple

Level = Literal["problem", "warning", "note"]
"""The levels of findings, the most serious first."""


class Finding(NamedTuple):
    """One thing that a check found, and how to fix it. The field names are keys in the `--json` output."""

    level: Level
    """Only the level "problem" makes the command fail."""
    text: str
    cure: str
    """What the user should do."""
    rule: str | None = None
    """The name of the rule, which a comment can use to silence the finding."""
    file: str | None = None
    """The file at fault, relative to the Space's folder."""
    line: int | None = None

    def at_most_warning(self) -> Finding:
        """Return this finding at a level that does not make the command fail."""
        return self._replace(level="warning") if self.level == "problem" else self
