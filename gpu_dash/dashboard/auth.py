"""Who may see what. A client's address proves nothing, so loopback is no exception."""

from __future__ import annotations

import enum
import functools
import hmac
import logging
import os
import secrets
from pathlib import Path
from typing import Any

from ..config.settings import Settings
from ..core import environment
from . import sign_in

log = logging.getLogger("gpu_dash")


class Role(enum.Enum):
    STRANGER = "stranger"
    VIEWER = "viewer"
    """Sees figures and charts, but no error text."""
    MAINTAINER = "maintainer"


class Access:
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
        if has_token or sign_in.is_maintainer(request):
            return Role.MAINTAINER
        return Role.VIEWER if self._public else Role.STRANGER

    def how_to_get_in(self) -> str:
        if self.made_token is not None:
            return "Open the link that the app printed when it started, or paste the token from it."
        if sign_in.is_offered():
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
