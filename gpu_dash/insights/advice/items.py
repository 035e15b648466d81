"""One piece of advice, and its forms as text and as JSON."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...core.text import printable

TIER_NAMES = {"anonymous": "anonymous", "free": "free", "pro": "PRO"}


class Change(NamedTuple):
    before: float
    after: float


class Advice(NamedTuple):
    kind: str
    function: str | None
    title: str
    evidence: str
    paste: str | None
    """The line to paste, or `None` if no line would help."""
    effect: str
    """What following the advice is expected to do. It is always an estimate."""
    paste_in: str = "the decorator"
    runs_a_day: dict[str, Change] | None = None
    """A visitor's estimated daily runs, now and if the advice is followed.

    The keys are the quota tiers: "anonymous", "free" and "pro".
    """

    def as_text(self) -> str:
        lines = [self.title if self.function is None else f"{self.function}: {self.title}", self.evidence]
        lines += [f"In {self.paste_in}: {self.paste}"] if self.paste else []
        lines.append(f"Estimate: {self.effect}")
        if self.runs_a_day:
            tiers = (f"{TIER_NAMES[t]} {runs(a)} -> {runs(b)}" for t, (a, b) in self.runs_a_day.items())
            lines.append(f"Estimated runs a day for each visitor: {', '.join(tiers)}.")
        return "\n  ".join(map(printable, lines))

    def as_json(self) -> dict[str, Any]:
        tiers = {
            tier: {"before": round(before, 1), "after": round(after, 1)}
            for tier, (before, after) in (self.runs_a_day or {}).items()
        }
        fields = {name: getattr(self, name) for name in self._fields if name not in ("effect", "runs_a_day")}
        return fields | {"estimate": {"effect": self.effect, "runs_a_day": tiers or None}}


class Report(NamedTuple):
    advice: list[Advice]
    notes: list[str]
    """Why some functions have no advice."""


def runs(count: float) -> str:
    return f"{count:.1f}" if 0 < count < 99.95 else f"{count:,.0f}"
