"""Who may see what. A client's address proves nothing, so loopback is no exception."""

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


class Role(enum.Enum):
    STRANGER = "stranger"
    VIEWER = "viewer"
    """Sees figures and charts, but no error text."""
    MAINTAINER = "maintainer"


class Authorizer:
    def __init__(self, settings: Settings, public: bool = False) -> None:
        self._public = public
        # A Space's log can be public, so no token is made there: nobody could be told it safely.
        made = settings.token is None and not environment.is_space()
        self.made_token = _stored_token(settings.home / "token") if made else None
        self._token = settings.token or self.made_token

    def role(self, typed: object, request: Any) -> Role:
        """The one place that decides. `typed` came in the request's body; query strings are never read."""
        headers = getattr(request, "headers", None)
        scheme, _, bearer = (headers.get("authorization", "") if headers else "").partition(" ")
        has_token = self._matches(typed) or (scheme.lower() == "bearer" and self._matches(bearer))
        if has_token or is_maintainer(request):
            return Role.MAINTAINER
        return Role.VIEWER if self._public else Role.STRANGER

    def how_to_get_in(self) -> str:
        if self.made_token is not None:
            return "Open the link that the app printed when it started, or paste the token from it."
        if is_offered():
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
    """Kept in the home folder, so that a bookmarked link goes on working."""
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


_VARIABLES = ("OAUTH_CLIENT_ID", "OAUTH_CLIENT_SECRET", "OAUTH_SCOPES", "OPENID_PROVIDER_URL")
_WRITERS = ("admin", "write")


def _is_real() -> bool:
    """This is Gradio's own test for a Space. Anywhere else its sign-in is a mock that admits anyone."""
    return environment.is_space() and os.environ.get("SYSTEM") == "spaces"


def is_offered() -> bool:
    """Whether the Space has `hf_oauth: true`, and Gradio can serve it."""
    if not (_is_real() and all(map(os.environ.get, _VARIABLES))):
        return False
    return all(map(importlib.util.find_spec, ("authlib", "itsdangerous")))


def is_maintainer(request: Any) -> bool:
    request = getattr(request, "request", request)  # Gradio's wraps Starlette's.
    owner = os.environ.get("SPACE_AUTHOR_NAME") or os.environ.get("SPACE_ID", "").partition("/")[0]
    if not (_is_real() and owner):
        return False
    try:
        info = request.scope["session"]["oauth_info"]
        if (
            _is_from_another_site(request.headers)
            or (info.get("expires_at") or time.time() + 1) < time.time()
        ):
            return False
        user = info["userinfo"]
        accounts = [user, *(org for org in user.get("orgs") or () if org.get("roleInOrg") in _WRITERS)]
        # Not `name`, which anyone may set to anything.
        return any(
            str(account.get("preferred_username") or "").lower() == owner.lower() for account in accounts
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        return False


def _is_from_another_site(headers: Any) -> bool:
    """Gradio's cookie goes with requests from any page, and on a Space it lets any page read the answer."""
    if (site := headers.get("sec-fetch-site")) is not None:
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    hosts = [headers.get("host"), *os.environ.get("SPACE_HOST", "").replace(",", " ").split()]
    return origin is not None and urlsplit(origin).netloc not in hosts
