"""Finds pins that conflict with each other, or with what the platform installs in the same pip command."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from .. import Finding
from ..files import shorten
from ..runtime import Runtime
from . import releases
from .requirements import Entry
from .specifiers import is_satisfiable, merge

_PREINSTALLED = {"gradio": "the one that sdk_version names", "spaces": "its own"}
"""Maps each package that Hugging Face preinstalls to the words that describe its version in a message."""
_ADDED_BY_PLATFORM = ("uvicorn>=0.14.0", "websockets>=10.4")
_MAX_CLAUSES = 20
"""Comparing a package's pins takes quadratic time, so any beyond this many clauses are left out."""
_FAILS = "so the build fails"


class _Need(NamedTuple):
    """A limit on a package's version, from a line of requirements.txt or else from the platform."""

    specifier: SpecifierSet
    origin: str
    """Words that say who needs what, such as "Gradio 6.34.0 needs numpy<3"."""
    entry: Entry | None = None


_Needs = defaultdict[str, list[_Need]]


def check(entries: Sequence[Entry], runtime: Runtime) -> Iterator[Finding]:
    needs = _platform_needs(runtime)
    for entry in entries:
        if entry.name in _PREINSTALLED:
            yield from _check_preinstalled(entry, runtime)
        elif conflict := _conflict(entry.specifier, needs[entry.name]):
            yield _report(entry, f"but {conflict.origin}", conflict, runtime)
        elif _count_clauses(needs[entry.name]) + len(entry.specifier) <= _MAX_CLAUSES:
            origin = f"line {entry.line} has `{shorten(entry.text)}`"
            needs[entry.name].append(_Need(entry.specifier, origin, entry))
    for package in releases.packages():
        yield from _check_requirements_of(package, needs, runtime)


def _count_clauses(needs: Sequence[_Need]) -> int:
    return sum(len(need.specifier) + 1 for need in needs)  # A line with no pin takes time too.


def _platform_needs(runtime: Runtime) -> _Needs:
    needs = _Needs(list)
    if runtime.sdk_version and runtime.sdk_version.major < 4:  # The table of releases begins later.
        return needs
    wanted = [
        (f"Gradio {runtime.gradio}", each)
        for each in releases.installed_with("gradio", runtime.gradio, runtime.python)
    ]
    for who, requirement in wanted + [("the platform", Requirement(line)) for line in _ADDED_BY_PLATFORM]:
        extra = ", for its MCP server" if "mcp" in str(requirement.marker) else ""
        need = _Need(requirement.specifier, f"{who} needs {_spell(requirement)}{extra}")
        needs[canonicalize_name(requirement.name)].append(need)
    return needs


def _conflict(specifier: SpecifierSet, needs: Sequence[_Need]) -> _Need | None:
    """Return the first need that, with those before it, leaves `specifier` no version."""
    if len(specifier) > _MAX_CLAUSES or not specifier:
        return None
    if not is_satisfiable(specifier):
        return _Need(specifier, "no version can match that")
    for count, need in enumerate(needs, 1):
        if not is_satisfiable(merge([specifier, *(each.specifier for each in needs[:count])])):
            return need
    return None


def _check_requirements_of(package: str, needs: _Needs, runtime: Runtime) -> Iterator[Finding]:
    """Yield a problem if every allowed release of a package requires something that is ruled out."""
    entries, known = [need.entry for need in needs[package] if need.entry], releases.versions(package)
    if not needs[package] or any(entry.url for entry in entries):
        return
    allowed = merge(need.specifier for need in needs[package])
    may_be_older = is_satisfiable(allowed & f"<{known[0]}")
    conflicts = []
    for version in reversed(list(allowed.filter(known))):
        if not (conflict := _release_conflict(package, version, needs, runtime, may_be_older)):
            return
        conflicts.append(conflict)
    if conflicts:
        requires, other = conflicts[0]
        if entries:
            yield _report(entries[-1], f"but {requires}, and {other.origin}", other, runtime)
        elif other.entry:
            yield _report(
                other.entry, f"but {needs[package][0].origin}, and {requires}", needs[package][0], runtime
            )


def _release_conflict(
    package: str, version: str, needs: _Needs, runtime: Runtime, may_be_older: bool
) -> tuple[str, _Need] | None:
    """Return a requirement of a release that cannot be met, and the need that rules it out.

    A release older than the table may fit an old pin. So if one is allowed, only the platform's needs count.
    """
    for requirement in releases.installed_with(package, version, runtime.python):
        others = [
            need for need in needs[canonicalize_name(requirement.name)] if not (may_be_older and need.entry)
        ]
        if others and (conflict := _conflict(requirement.specifier, others)):
            return f"{package} {version} needs {_spell(requirement)}", conflict
    return None


def _report(entry: Entry, fault: str, other: _Need, runtime: Runtime) -> Finding:
    if not other.origin.startswith("Gradio"):
        cure = "Change or remove one of the two." if other.entry else "Change the pin, or remove it."
        return entry.problem("pin-conflict", f"{fault}, {_FAILS}", cure)
    other_way = (
        "choose another sdk_version" if runtime.sdk_version else "set sdk_version to a Gradio that fits"
    )
    cure = f"Leave {entry.name} unpinned, or {other_way}."
    if runtime.is_gradio_known:
        return entry.problem("gradio-conflict", f"{fault}, {_FAILS}", cure)
    fault += f". If Gradio {runtime.sdk_version} does too, the build fails"
    return entry.problem("gradio-conflict", fault, cure).at_most_warning()


def _check_preinstalled(entry: Entry, runtime: Runtime) -> Iterator[Finding]:
    fault, chosen = f"but the platform installs {_PREINSTALLED[entry.name]}", runtime.sdk_version
    if entry.name == "gradio" and chosen and not entry.specifier.contains(chosen, prereleases=True):
        yield entry.problem("gradio-conflict", f"{fault}, {chosen}, {_FAILS}", "Remove the line.")
    elif any(clause.operator not in (">", ">=") for clause in entry.specifier):
        fault += ", so the build fails whenever the two differ"
        yield entry.problem("platform-pin", fault, "Remove the line.").at_most_warning()


def _spell(requirement: Requirement) -> str:
    return f"{requirement.name}{requirement.specifier}"
