"""Lists the differences between two fingerprints, with the pins that would undo them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from .fingerprint import Facts, digest, may_have_same_models
from .packages import FROM_GIT, short_version

_REQUIREMENTS = "requirements.txt"
_README = "the front matter of the Space's README"
_KINDS = ("code", "commit", "gpu", "hardware", "python", "model", "setting", "package")
"""The order in which changes are listed."""
_MAIN_PACKAGES = ("torch", "transformers", "diffusers", "accelerate", "peft", "gradio", "spaces", "numpy")
"""A rebuild can move dozens of packages. These come first, as they most often change how a call behaves."""
_CHOSEN_BY_THE_PLATFORM = ("spaces", "gradio-client")
_NAMED_IN_SUMMARY = 3
_HASH = re.compile(r"[0-9a-f]{40,64}")


class Change(NamedTuple):
    kind: str
    what: str
    before: str | None
    after: str | None
    """`None` if the deploy has no such thing, or if a setting has its default."""
    pin: str | None = None
    """The line that would bring back `before`."""
    pin_in: str | None = None
    files: Sequence[str] = ()
    """For a change of code, the files that differ."""

    def shown(self, value: str | None) -> str:
        """Return `before` or `after` in a short form."""
        if value is None:
            return "default" if self.kind == "setting" else "none"
        return value[:7] if self.kind == "code" or _HASH.fullmatch(value) else short_version(value)

    def describe(self) -> str:
        if self.kind == "code":
            return f"code changed in {_first_few(self.files, ', ')}"
        if self.kind == "model" and None in (self.before, self.after):  # The app may load it later.
            return f"{self.what} {'no longer' if self.before else 'now'} loaded at the start"
        if self.kind == "setting" and None in (self.before, self.after):
            return f"{self.what} {f'set to {self.after}' if self.after else 'reset to its default'}"
        if self.kind == "package" and None in (self.before, self.after):
            return (
                f"{self.what} {self.shown(self.before or self.after)} {'removed' if self.before else 'added'}"
            )
        return f"{self.what} {self.shown(self.before)} to {self.shown(self.after)}"


def between(before: Facts, after: Facts) -> list[Change]:
    changes, files = [], []
    for name in sorted(before.keys() | after.keys()):
        kind, _, subject = name.partition(" ")
        if (old := before.get(name)) == (new := after.get(name)):
            continue
        if kind == "file":
            files.append(subject)
        else:
            changes.append(Change(kind, subject or kind, old, new, *_pin(kind, subject, old, new)))
    if files:
        changes.append(Change("code", "code", _code_hash(before), _code_hash(after), files=files))
    elif may_have_same_models(before, after):
        changes = [change for change in changes if change.kind != "model"]
    return sorted(changes, key=lambda each: (_rank(each.kind, _KINDS), _rank(each.what, _MAIN_PACKAGES)))


def has_same_code(changes: Sequence[Change]) -> bool:
    return all(change.kind != "code" for change in changes)


def summarize(changes: Sequence[Change]) -> str:
    """Return the changes in one line, such as "same code; transformers 5.26 to 5.27"."""
    is_same = has_same_code(changes)
    parts = [change.describe() for change in changes if is_same or change.kind != "commit"]
    return "; ".join(filter(None, ["same code" if is_same else "", _first_few(parts, "; ")]))


def diff_command(changes: Sequence[Change]) -> str | None:
    """Return the git command that shows what was edited, if the deploy has another commit."""
    for change in changes:
        if change.kind == "commit" and change.before and change.after:
            return f"git diff {change.shown(change.before)} {change.shown(change.after)}"
    return None


def pins_by_place(changes: Sequence[Change]) -> dict[str, list[str]]:
    places: dict[str, list[str]] = {}
    for change in changes:
        if change.pin and change.pin_in:
            places.setdefault(change.pin_in, []).append(change.pin)
    return places


def _pin(kind: str, subject: str, old: str | None, new: str | None) -> tuple[str | None, str | None]:
    if old is None or (kind == "package" and subject in _CHOSEN_BY_THE_PLATFORM):
        return None, None
    if kind == "package":
        version, _, source = old.partition(FROM_GIT)
        if subject == "gradio" and not source:
            return f"sdk_version: {version}", _README
        # A build's tag, such as +cu130, is not on PyPI, so it is kept only if nothing else has changed.
        if (release := version.partition("+")[0]) != (new or "").partition("+")[0]:
            version = release
        return f"{subject} @ {source}" if source else f"{subject}=={version}", _REQUIREMENTS
    if kind == "python":
        return f'python_version: "{old}"', _README
    if kind == "model" and new is not None:
        return f'revision="{old}"', f"the call that loads {subject}"
    return None, None


def _code_hash(facts: Facts) -> str:
    return digest({name: value for name, value in facts.items() if name.startswith("file ")})


def _rank(name: str, order: Sequence[str]) -> int:
    return order.index(name) if name in order else len(order)


def _first_few(names: Sequence[str], separator: str) -> str:
    more = len(names) - _NAMED_IN_SUMMARY
    return separator.join([*names[:_NAMED_IN_SUMMARY], *([f"and {more} more"] if more > 0 else [])])
