"""Lists the installed packages and their versions."""

from __future__ import annotations

import contextlib
import json
import re
from importlib import metadata
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

FROM_GIT = " @ "
"""Stands between the version and the source of a package that was installed from a repository."""


def installed() -> dict[str, str]:
    """Return each package's version, by name. Of two copies, the one that Python imports counts."""
    versions: dict[str, str] = {}
    for package in metadata.distributions():
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            # `package.metadata` would parse the whole description too, which is twenty times slower.
            text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
            fields = dict(re.findall(r"^(Name|Version): *(\S+)", text.partition("\n\n")[0], re.MULTILINE))
            versions.setdefault(canonicalize_name(fields["Name"]), fields["Version"] + _source(package))
    return versions


def short_version(version: str) -> str:
    """Return a version from `installed`, with only the short commit of a repository that it came from."""
    number, _, source = version.partition(FROM_GIT)
    return f"{number} ({source.rpartition('@')[2][:7]})" if source else number


def _source(package: metadata.Distribution) -> str:
    """Return the repository and commit of a package, whose version stays the same from commit to commit."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if "vcs_info" not in origin:
        return ""
    url, checkout = urlsplit(origin["url"]), origin["vcs_info"]
    if url.scheme != "ssh":  # A user name in an https address may be a token.
        url = url._replace(netloc=url.netloc.rpartition("@")[2])
    folder = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return f"{FROM_GIT}{checkout['vcs']}+{url.geturl()}@{checkout['commit_id']}{folder}"
