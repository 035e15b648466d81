"""Checks that the builds of torch, its companions and any wheels fit ZeroGPU and each other."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from packaging.specifiers import SpecifierSet

from .. import Finding
from ..files import shorten
from .requirements import Entry, file_name

_TORCH = ("2.8.0", "2.9.1", "2.10.0", "2.11.0")
_RELEASES = {"torch": _TORCH, "torchaudio": _TORCH, "torchvision": ("0.23.0", "0.24.1", "0.25.0", "0.26.0")}
"""The releases that ZeroGPU accepts. Those at the same position are built for each other."""
_WHEEL = re.compile(
    r"[^-]+-(?P<version>[^-]+)(-[^-]+)?-(?P<python>[^-]+)-(?P<abi>[^-]+)-(?P<system>[^-]+)\.whl"
)


def check(entries: Sequence[Entry], python: str) -> Iterator[Finding]:
    family = [entry for entry in entries if entry.name in _RELEASES]
    for entry in family:
        yield from _check_version(entry)
    yield from _check_companions([entry for entry in family if _allowed(entry)])
    for entry in entries:
        if entry.url and (wheel := _WHEEL.fullmatch(file_name(entry.url))):
            yield from _check_wheel(entry, wheel, python)


def _allowed(entry: Entry) -> set[int]:
    """Return the positions of the accepted releases that a line allows. A build such as +cu128 is ignored."""
    specifier = SpecifierSet(re.sub(r"\+[^,]+", "", str(entry.specifier)))
    return {index for index, release in enumerate(_RELEASES[entry.name]) if specifier.contains(release)}


def _check_version(entry: Entry) -> Iterator[Finding]:
    *others, last = releases = _RELEASES[entry.name]
    cure = f"Leave {entry.name} unpinned, or pin one of those."
    if "+cpu" in str(entry.specifier) or "/whl/cpu" in (entry.url or ""):
        yield entry.problem("cpu-torch", "a build that cannot use a GPU", f"Leave {entry.name} unpinned.")
    elif not _allowed(entry):
        span = " to ".join(release.rpartition(".")[0] for release in (releases[0], last))
        result = "refuses to build the Space" if entry.name == "torch" else "has no torch that fits it"
        fault = (
            f"and ZeroGPU {result}. It works with {entry.name} {span}: exactly {', '.join(others)} or {last}"
        )
        yield entry.problem("torch-version", fault, cure)


def _check_companions(family: Sequence[Entry]) -> Iterator[Finding]:
    """Yield the lines of torchvision and torchaudio that are built for another torch than the one pinned."""
    common, narrowest = set(range(len(_TORCH))), None
    for entry in sorted(family, key=lambda entry: entry.name != "torch"):
        both = common & _allowed(entry)
        if narrowest and not both and entry.name != narrowest.name:
            fault = (
                f"which is built for another torch than `{shorten(narrowest.text)}` on line {narrowest.line}"
            )
            yield entry.problem(
                "torch-mismatch", f"{fault}, so it fails to install or to load", _pin(entry, common)
            )
        elif both and both != common:
            common, narrowest = both, entry
    yield from _check_torchaudio([entry for entry in family if entry.name == "torchaudio"], common)


def _check_torchaudio(entries: Sequence[Entry], common: set[int]) -> Iterator[Finding]:
    """From 2.11, torchaudio names no torch in its metadata, so pip pairs it with an older one."""
    newest = len(_TORCH) - 1
    if (
        entries
        and newest not in common
        and all(_allowed(e) >= {newest, max(common)} and not e.url for e in entries)
    ):
        fault = f"so pip takes the newest torchaudio, which fails to load with torch {_TORCH[max(common)]}"
        yield entries[0].problem("torch-mismatch", fault, _pin(entries[0], common)).at_most_warning()


def _pin(entry: Entry, common: set[int]) -> str:
    return f"Write {entry.name}=={_RELEASES[entry.name][max(common)]}."


def _check_wheel(entry: Entry, wheel: re.Match[str], python: str) -> Iterator[Finding]:
    tag = "cp" + "".join(python.split(".")[:2])
    built_for = re.search(r"torch2\.([0-7])(?!\d)", wheel["version"])
    if wheel["abi"].startswith("cp") and tag not in wheel["python"].split("."):
        fault = (
            f"a wheel for {shorten(wheel['python'])}, but the Space has Python {python}, so the build fails"
        )
        yield entry.problem("wrong-wheel", fault, f"Use the wheel for {tag}, or change python_version.")
    elif not re.search(r"^any$|linux.*x86_64", wheel["system"]):
        fault = f"a wheel for {shorten(wheel['system'])}, so the build fails"
        yield entry.problem("wrong-wheel", fault, "Use the wheel for Linux on x86_64.")
    elif built_for:
        fault = f"a wheel for torch 2.{built_for[1]}, which will probably fail to load with ZeroGPU's torch"
        cure = f"Use a wheel for one of torch {', '.join(_TORCH)}, and pin that torch."
        yield entry.problem("wrong-wheel", fault, cure).at_most_warning()
