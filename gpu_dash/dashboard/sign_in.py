"""Hugging Face sign-in, which tells a Space's owner, or a writer in its organisation, from anyone else."""

from __future__ import annotations

import importlib.util
import os
import time
from typing import Any
from urllib.parse import urlsplit

from ..core import environment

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
