"""Works out which Python, Gradio and app a Space starts, and checks that ZeroGPU can run them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from . import Finding
from .files import shorten
from .front_matter import FrontMatter, kind_of
from .packages import releases
from .packages.requirements import Entry

_PYTHONS = {"3.10": "3.10.13", "3.12": "3.12.12"}
"""ZeroGPU's versions of Python. The first is the default."""
_VERSION = re.compile(r"v?[0-9]{1,6}(\.[0-9]{1,6}){0,2}(\.?(a|b|rc|dev|post)[0-9]{1,6})?")


class Runtime(NamedTuple):
    python: str
    """The full version, such as "3.12.12"."""
    gradio: str
    """The chosen release of Gradio or, if that is not known, the nearest one that is."""
    sdk_version: Version | None

    @property
    def is_gradio_known(self) -> bool:
        """Without sdk_version, a Space gets the newest Gradio."""
        return self.sdk_version in (None, Version(self.gradio))


def app_file(front: FrontMatter) -> str:
    return front.text("app_file") or "app.py"


def versions_for(front: FrontMatter) -> Runtime:
    known, text = releases.versions("gradio"), front.text("sdk_version")
    chosen = Version(text) if _VERSION.fullmatch(text) else None
    older = [version for version in known if chosen is None or Version(version) <= chosen]
    minor = _minor(front.text("python_version"))
    other = f"{minor}.0" if re.fullmatch(r"3\.([6-9]|1[0-9])", minor) else _PYTHONS["3.10"]
    return Runtime(_PYTHONS.get(minor, other), (older or known[:1])[-1], chosen)


def with_pinned_gradio(runtime: Runtime, entries: Sequence[Entry]) -> Runtime:
    """Without sdk_version, assume the newest Gradio that requirements.txt allows, not the newest of all."""
    allowed = releases.versions("gradio")
    for entry in entries:
        if entry.name == "gradio" and runtime.sdk_version is None:
            allowed = list(entry.specifier.filter(allowed)) or allowed
            runtime = runtime._replace(gradio=allowed[-1])
    return runtime


def check(front: FrontMatter, folder: Path) -> Iterator[Finding]:
    if (sdk := front.text("sdk")) != "gradio":
        text = f"ZeroGPU runs only Gradio Spaces, and sdk is {shorten(sdk) or 'not set'}."
        yield front.problem("unsupported-sdk", "sdk", text, "Set sdk: gradio.")
        return
    yield from _check_gradio(front, versions_for(front))
    yield from _check_python(front)
    app = app_file(front)
    if not os.path.isfile(folder / app) or os.path.normpath(app).startswith(("../", "/")):
        text = f"The Space starts {shorten(app)}, which is not here."
        yield front.problem("missing-app-file", "app_file", text, "Set app_file to the app's file.")


def _check_gradio(front: FrontMatter, runtime: Runtime) -> Iterator[Finding]:
    text, chosen = shorten(front.text("sdk_version")), runtime.sdk_version
    newest = releases.versions("gradio")[-1]
    if text and chosen is None:
        fault = f"sdk_version is `{text}`, which is not a version, so the Space cannot be built."
        yield front.problem("gradio-version", "sdk_version", fault, f"Name one release, such as {newest}.")
    elif chosen and chosen.major < 4:
        fault = f"ZeroGPU needs Gradio 4 or later, and sdk_version is {text}."
        yield front.problem(
            "gradio-version", "sdk_version", fault, "Raise sdk_version. gpu_dash is tested from 5.49."
        )
    elif chosen and not (runtime.is_gradio_known or chosen.is_prerelease or chosen > Version(newest)):
        fault = f"Gradio {text} is not a known release. If it does not exist, the Space cannot be built."
        cure = f"The nearest release is {runtime.gradio}."
        yield front.problem("gradio-version", "sdk_version", fault, cure).at_most_warning()


def _check_python(front: FrontMatter) -> Iterator[Finding]:
    python = front.text("python_version")
    is_misread = python == "3.10" and kind_of(front.values["python_version"]) == "a number"
    if is_misread or (python and _minor(python) not in _PYTHONS):
        value = "3.1. YAML reads 3.10 without quotes as 3.1" if is_misread else shorten(python)
        text = f"ZeroGPU has Python {' and '.join(_PYTHONS)}, and python_version is {value}. "
        text += "The Space cannot run there with that version."
        cure = f'Set python_version: "{"3.10" if is_misread else "3.12"}".'
        yield front.problem("python-version", "python_version", text, cure)


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])
