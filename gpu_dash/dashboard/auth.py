"""Decides what each viewer may see. A client's address proves nothing, so localhost gets no extra access."""

from __future__ import annotations

import enum
import functools
import hmac
import importlib.util
import logging
import os
import secrets
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..config.settings import Settings
from ..core import environment

log = logging.getLogger("gpu_dash")


class Role(enum.IntEnum):
    """A viewer's role. A higher role may do all that a lower one may."""

    STRANGER = 0
    VIEWER = 1
    """Sees figures and charts, but no error text, visitor or single call's details."""
    MAINTAINER = 2


class Authorizer:
    def __init__(self, settings: Settings, public: bool = False) -> None:
        self.is_public = public
        # A Space's log can be public, so there is no safe place to print a token, and none is generated.
        made = settings.token is None and not environment.is_space()
        self.made_token = _stored_token(settings.home / "token") if made else None
        self._token = settings.token or self.made_token

    def role(self, typed: object, request: Any) -> Role:
        """Return the role of a request. All access is decided here.

        `typed` is the token from the request's body. Query strings are never read.
        """
        headers = getattr(request, "headers", None)
        scheme, _, bearer = (headers.get("authorization", "") if headers else "").partition(" ")
        has_token = self._matches(typed) or (scheme.lower() == "bearer" and self._matches(bearer))
        if has_token or is_maintainer(request):
            return Role.MAINTAINER
        return Role.VIEWER if self.is_public else Role.STRANGER

    def access_help(self, can_sign_in: bool) -> str:
        if self.made_token is not None:
            return "Paste the link that the app printed when it started, or the token from it."
        if can_sign_in:
            who = "Sign in as this Space's owner, or as a member of its organisation with write access"
            return f"{who}, or enter the value of GPU_DASH_TOKEN." if self._token else f"{who}."
        if self._token is not None:
            return "Enter the value of GPU_DASH_TOKEN."
        return (
            "Add a secret named GPU_DASH_TOKEN in this Space's settings, then enter its value here. "
            "Or set hf_oauth: true in its README, to sign in."
        )

    def _matches(self, offered: object) -> bool:
        if self._token is None or not isinstance(offered, str):
            return False
        return hmac.compare_digest(*(t.encode(errors="replace") for t in (offered.strip(), self._token)))


@functools.cache
def _stored_token(path: Path) -> str:
    """Return the token in this file, or make one and save it, so that a bookmarked link keeps working."""
    token = secrets.token_urlsafe(24)
    try:
        if path.exists() and (stored := path.read_text(errors="replace").strip()):
            return stored
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(token)
    except OSError as error:
        log.warning("The Stats token will change at each start, as %s cannot be used: %s", path, error)
    return token


_OAUTH_VARIABLES = ("OAUTH_CLIENT_ID", "OAUTH_CLIENT_SECRET", "OAUTH_SCOPES", "OPENID_PROVIDER_URL")
_ROLES_THAT_WRITE = ("admin", "write")


def _has_real_sign_in() -> bool:
    """Return whether Gradio sees this as a Space. Anywhere else, its sign-in is a mock that admits anyone."""
    return environment.is_space() and os.environ.get("SYSTEM") == "spaces"


def offers_sign_in() -> bool:
    """Return whether the Space has `hf_oauth: true`, and Gradio has the packages for sign-in."""
    if not (_has_real_sign_in() and all(map(os.environ.get, _OAUTH_VARIABLES))):
        return False
    return all(map(importlib.util.find_spec, ("authlib", "itsdangerous")))


def has_session(request: Any) -> bool:
    """Return whether the app serves Gradio's sign-in. With `routes()` alone, it needs a `gr.LoginButton`."""
    return "session" in getattr(request, "scope", ())


def is_maintainer(request: Any) -> bool:
    """Return whether the user is signed in as the Space's owner, or as a member with write access."""
    owner = os.environ.get("SPACE_AUTHOR_NAME") or os.environ.get("SPACE_ID", "").partition("/")[0]
    if not (_has_real_sign_in() and owner):
        return False
    try:
        info = request.scope["session"]["oauth_info"]
        if (
            _is_from_another_site(request.headers)
            or (info.get("expires_at") or time.time() + 1) < time.time()
        ):
            return False
        user = info["userinfo"]
        accounts = [
            user,
            *(org for org in user.get("orgs") or () if org.get("roleInOrg") in _ROLES_THAT_WRITE),
        ]
        # Do not compare `name`: anyone can set theirs to anything.
        return any(
            str(account.get("preferred_username") or "").lower() == owner.lower() for account in accounts
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        return False


def _is_from_another_site(headers: Any) -> bool:
    """Return whether another site's page made the request.

    Browsers send Gradio's cookie with requests from any page, and on a Space any page may read the answer. So
    without this check, another site could act as a signed-in maintainer.
    """
    if (site := headers.get("sec-fetch-site")) is not None:
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    hosts = [headers.get("host"), *environment.space_hosts()]
    return origin is not None and urlsplit(origin).netloc not in hosts
