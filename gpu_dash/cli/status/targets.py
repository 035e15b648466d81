"""Reads what a target names, and checks many targets at once, each within a time limit."""

from __future__ import annotations

import contextlib
import ipaddress
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Literal, NamedTuple, TypeVar
from urllib.parse import SplitResult, parse_qsl, urlsplit

from huggingface_hub import constants

from ...dashboard.routes import PREFIX
from ...errors import GPUDashError
from .. import common
from . import app
from .hub import MAX_SPACES, SPACE_DOMAIN, Hub, HubFailed
from .result import Status

DEADLINE_S = 25
_NAME = re.compile(r"\w[\w.-]{0,95}")
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")

T = TypeVar("T")


class Target(NamedTuple):
    kind: Literal["owner", "space", "space_host", "url"]
    name: str
    token: str | None = None
    """The dashboard's token, if the target is a maintainer's link."""
    path: str = ""
    """Where the app is mounted in a Space."""


def parse(text: str) -> Target:
    with contextlib.suppress(ValueError):
        url = urlsplit(_with_scheme(text.strip()))
        is_on_hub = url.hostname in _HUB_HOSTS or url.geturl().startswith(f"{constants.ENDPOINT}/spaces/")
        if target := _parse_name(url) if is_on_hub or not url.scheme else _parse_url(url):
            return target
    shown = re.sub(r"(?<=://)[^/]*@|#.*", "", text)[:100]
    raise GPUDashError(
        f"{shown!r} is not an owner, a Space such as owner/name, or an http(s) URL without a password."
    )


def _with_scheme(text: str) -> str:
    """Add the scheme to an address that was typed without one."""
    host = text.partition("/")[0].lower()
    if "://" in text:
        return text
    if host in _HUB_HOSTS or host.endswith(SPACE_DOMAIN):
        return f"https://{text}"
    return f"http://{text}" if ":" in host or host == "localhost" or _is_address(host) else text


def _parse_name(url: SplitResult) -> Target | None:
    parts = url.path.strip("/").split("/")
    if parts[0] == "spaces" and len(parts) > 2:
        parts = parts[1:3]
    elif url.scheme and parts[1:] in ([], ["spaces"]):  # An owner's page on the Hub.
        parts = parts[:1]
    elif url.scheme:
        return None
    if len(parts) > 2 or not all(map(_NAME.fullmatch, parts)):
        return None
    return Target("space" if len(parts) == 2 else "owner", "/".join(parts))


def _parse_url(url: SplitResult) -> Target | None:
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.username:
        return None
    path = url.path.partition(PREFIX)[0].rstrip("/")
    if (host := url.hostname.rstrip(".")).endswith(SPACE_DOMAIN):
        return Target("space_host", host, path=path)
    token = dict(parse_qsl(url.fragment)).get("gpu-dash-token")
    return Target("url", f"{url.scheme}://{url.netloc}{path}", token)


def _is_address(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(text))
    return False


def check(targets: Sequence[Target], token: str | None, with_details: bool) -> list[Status]:
    """Return a status for each target, and for each Space of an owner."""
    hub = Hub(token)
    expanded, problems = _expand_owners(targets, hub)
    checks = {
        each.name + each.path: _begin(partial(_check, each, hub, token, with_details))
        for each in dict.fromkeys(expanded)
    }
    until = time.monotonic() + DEADLINE_S
    return [*(_result(name, future, until) for name, future in checks.items()), *problems]


def _expand_owners(targets: Sequence[Target], hub: Hub) -> tuple[list[Target], list[Status]]:
    """Return the targets with each owner's Spaces in its place, and a status for each list that failed."""
    owners = {
        each.name: _begin(partial(hub.spaces_of, each.name)) for each in targets if each.kind == "owner"
    }
    login = _begin(hub.own_accounts) if owners else None
    until, problems, expanded = time.monotonic() + DEADLINE_S, [], []
    for target in targets:
        if target.kind != "owner":
            expanded.append(target)
        elif isinstance(names := _result(target.name, owners[target.name], until), Status):
            problems.append(names)
        elif not names:
            problems.append(Status(target.name, "unknown", "The Hub lists no Space of this owner."))
        else:
            if len(names) > MAX_SPACES:
                common.say(f"Only the {MAX_SPACES} Spaces of {target.name} that changed last are checked.")
            expanded += [Target("space", name) for name in names[:MAX_SPACES]]
    if login is not None and isinstance(accounts := _result("(private Spaces)", login, until), Status):
        problems.append(accounts)
    elif login is not None and not accounts:
        common.say("Private Spaces are not listed. For those, log in or set HF_TOKEN.")
    return expanded, problems


def _check(target: Target, hub: Hub, token: str | None, with_details: bool) -> Status:
    if target.kind == "url":
        return app.App(target.name, target.name, lambda: app.Token(target.token or token)).ask(with_details)
    name = hub.space_at(target.name) if target.kind == "space_host" else target.name
    return hub.status(name, target.path, with_details)


def _begin(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a daemon thread. An executor would delay the exit while a server stalls."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _result(target: str, future: Future[T], until: float) -> T | Status:
    try:
        return future.result(max(0, until - time.monotonic()))
    except HubFailed as error:
        return Status(target, "unknown", str(error))
    except Exception as error:
        odd = f"Its answer could not be read ({type(error).__name__})."
        return Status(
            target, "unknown", odd if future.done() else f"There was no answer within {DEADLINE_S} s."
        )
