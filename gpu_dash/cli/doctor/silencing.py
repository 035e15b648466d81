"""Lets a comment such as `# gpu-dash: ignore[rule-name]` silence a finding.

A comment covers the statement, requirement or key that it is in. On its own line, it covers the next one.
"""

from __future__ import annotations

import bisect
import contextlib
import difflib
import io
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from . import Finding
from .files import shorten

_IGNORE = re.compile(r"#\s*gpu[-_]dash\s*:\s*ignore\b\s*(?:\[([^\]]*)\])?", re.IGNORECASE)
_LAYOUT_TOKENS = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT)


class Ignore(NamedTuple):
    """One rule that a comment silences."""

    rule: str
    file: str
    line: int
    covers: range
    """The lines that the comment applies to."""


def from_comments(file: str, comments: Iterable[tuple[int, str]], units: Sequence[range]) -> Iterator[Ignore]:
    """Yield what the comments silence. `units` are the lines of each statement of the file, in order."""
    ends = [unit.stop for unit in units]
    for line, comment in comments:
        if found := _IGNORE.search(comment):
            index = bisect.bisect_right(ends, line)
            covers = units[index] if index < len(units) else range(line, line + 1)
            for rule in dict.fromkeys(re.findall(r"[^\s,'\"]+", found[1] or "") or [""]):
                yield Ignore(rule, file, line, covers)


def from_python(file: str, source: str) -> Iterator[Ignore]:
    """Yield what a module's comments silence. Decorators and their `def` line count as one statement."""
    if not _IGNORE.search(source):
        return
    comments, units, first, opening = [], [], 0, ""
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(source, newline=None).readline):
            if token.type == tokenize.COMMENT:
                comments.append((token.start[0], token.string))
            elif token.type == tokenize.NEWLINE:
                if opening != "@" and first:
                    units.append(range(first, token.start[0] + 1))
                    first = 0
                opening = ""
            elif token.type not in _LAYOUT_TOKENS:
                first, opening = first or token.start[0], opening or token.string
    yield from from_comments(file, comments, units)


def apply(findings: Sequence[Finding], ignores: Sequence[Ignore]) -> tuple[list[Finding], int]:
    """Return the findings that stand, and how many were silenced. An unused comment adds a warning."""
    units = {(ignore.file, ignore.covers) for ignore in ignores}
    unit_at = {(file, line): covers for file, covers in units for line in covers}
    places = [(found.file, unit_at.get((found.file or "", found.line or 0))) for found in findings]
    silenced = {(ignore.file, ignore.covers, ignore.rule) for ignore in ignores}
    standing, rules_at = [], dict[tuple[str | None, range | None], set[str]]()
    for finding, place in zip(findings, places, strict=True):
        rules_at.setdefault(place, set()).add(finding.rule or "")
        if (*place, finding.rule) not in silenced:
            standing.append(finding)
    unused = [
        _unused_ignore(ignore, rules)
        for ignore in ignores
        if ignore.rule not in (rules := rules_at.get((ignore.file, ignore.covers), set()))
    ]
    return standing + unused, len(findings) - len(standing)


def _unused_ignore(ignore: Ignore, rules_here: set[str]) -> Finding:
    rule = shorten(ignore.rule)
    reason = f"no finding here has the rule {rule}" if rule else "it names no rule"
    if rules_here:
        (nearest,) = difflib.get_close_matches(rule, rules_here, n=1, cutoff=0)
        cure = f"Did you mean `# gpu-dash: ignore[{nearest}]`?"
    else:
        cure = "Remove it, or move it to the line that the finding names."
    text = f"This comment silences nothing, because {reason}."
    return Finding("warning", text, cure, "unused-ignore", ignore.file, ignore.line)
