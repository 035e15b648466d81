"""Asks the Hub about a Space. The Space itself is asked only if it runs, as any request would wake it."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from ...compat import hub_session
from ...core.text import without_terminal_codes
from ...insights import known_errors
from . import app
from .app import Token
from .result import Status

MAX_SPACES = 100
SPACE_DOMAIN = ".hf.space"
_LOG_S = 8
_LOG_LINES = 200
_SHOWN_LINES = 30
_SERVING = ("RUNNING", "RUNNING_BUILDING", "RUNNING_APP_STARTING")
_STAGES = {
    "SLEEPING": ("sleeping", "It is asleep, and was not woken."),
    "STOPPED": ("sleeping", "It is asleep, and was not woken."),
    "PAUSED": ("paused", "It has been paused."),
    "BUILDING": ("starting", "It is being built."),
    "APP_STARTING": ("starting", "It is starting."),
    "BUILD_ERROR": ("down", "Its build failed."),
    "RUNTIME_ERROR": ("down", "It crashed."),
    "CONFIG_ERROR": ("down", "The front matter of its README is not valid."),
    "NO_APP_FILE": ("down", "It has no app file."),
    "DELETING": ("down", "It is being deleted."),
}


class HubFailed(Exception):
    """The Hub gave no usable answer. The message is a reason for the target's line."""


class Hub:
    def __init__(self, dashboard_token: str | None) -> None:
        self._api, self._dashboard_token = huggingface_hub.HfApi(), dashboard_token
        self._accounts: set[str] | HubFailed | None = None
        self._accounts_lock = threading.Lock()

    def spaces_of(self, owner: str) -> list[str]:
        """Return up to `MAX_SPACES` + 1 names of an owner's Spaces, the last changed first."""
        with _asking():
            spaces = self._api.list_spaces(author=owner, sort="last_modified", limit=MAX_SPACES + 1)
            return [str(space.id) for space in spaces]

    def space_at(self, host: str) -> str:
        """Return the name of the Space at a host under hf.space. `HfApi` has no method for this."""
        with _asking():
            url = f"{self._api.endpoint}/api/spaces/by-subdomain/{host.removesuffix(SPACE_DOMAIN)}"
            answer = huggingface_hub.get_session().get(url, headers=huggingface_hub.utils.build_hf_headers())
            huggingface_hub.utils.hf_raise_for_status(answer)
            return str(answer.json()["id"])

    def status(self, name: str, path: str, with_details: bool) -> Status:
        target, page = name + path, f"{self._api.endpoint}/spaces/{name}"
        with _asking():
            try:
                space = self._api.space_info(name, timeout=app.TIMEOUT_S)
            except RepositoryNotFoundError:
                if self.own_accounts():
                    return Status(target, "down", "The Hub has no such Space that your token may read.", page)
                why = "The Hub has no such public Space. If it is private, log in or set HF_TOKEN."
                return Status(target, "unknown", why, page)
            runtime = space.runtime or self._api.get_space_runtime(name)
        stage = str(getattr(runtime.stage, "value", runtime.stage))
        if stage in _SERVING:
            return self._ask_app(target, space, path, with_details)._replace(stage=stage)
        verdict, reason = _STAGES.get(
            stage, ("unknown", "The Hub gives it a stage that gpu_dash does not know.")
        )
        status = Status(target, verdict, reason, page, stage)
        if verdict == "down":
            return self._explain_crash(status, name, runtime.raw.get("errorMessage"))
        return status

    def _ask_app(self, target: str, space: Any, path: str, with_details: bool) -> Status:
        if space.sdk == "static":
            return Status(
                target, "running", "It is a static Space.", f"{self._api.endpoint}/spaces/{space.id}"
            )
        url = str(space.host or f"https://{space.subdomain}{SPACE_DOMAIN}").rstrip("/")
        if not (space.host or space.subdomain) or not self._is_a_space_address(url):
            return Status(
                target, "running", "It was not asked, as the Hub gave no address under hf.space for it."
            )
        hub_token = huggingface_hub.get_token() if space.private else None
        return app.App(target, url + path, lambda: self._token_for(space), hub_token).ask(with_details)

    def _is_a_space_address(self, url: str) -> bool:
        """Return whether tokens may go to `url`. Another HF_ENDPOINT may serve Spaces on its own host."""
        space, hub = urlsplit(url), urlsplit(self._api.endpoint)
        if (space.scheme, space.hostname) == (hub.scheme, hub.hostname):
            return True
        return space.scheme == "https" and (space.hostname or "").endswith(SPACE_DOMAIN)

    def _token_for(self, space: Any) -> Token:
        """Return the dashboard's token if the Space is the user's own. A stranger's app could keep it."""
        if self._dashboard_token is None:
            return Token(None)
        with contextlib.suppress(HubFailed):
            if space.private or str(space.id).partition("/")[0].lower() in self.own_accounts():
                return Token(self._dashboard_token)
        return Token(
            None, "GPU_DASH_TOKEN goes only to your own Spaces, so log in as its owner or set HF_TOKEN."
        )

    def own_accounts(self) -> set[str]:
        """Return the user's name and organisations, or none if there is no token. It asks the Hub once."""
        with self._accounts_lock:
            if self._accounts is None:
                try:
                    with _asking():
                        user = self._api.whoami() if huggingface_hub.get_token() else None
                        accounts = (user, *user.get("orgs", ())) if user else ()
                        self._accounts = {account["name"].lower() for account in accounts}
                except HubFailed as error:
                    self._accounts = error
            if isinstance(self._accounts, HubFailed):
                raise self._accounts
            return self._accounts

    def _explain_crash(self, status: Status, name: str, message: object) -> Status:
        """Add the end of a crashed Space's log, and the known error that it shows."""
        summary = without_terminal_codes(message) if isinstance(message, str) else ""
        has_log = status.stage in ("BUILD_ERROR", "RUNTIME_ERROR")
        log = self._end_of_log(name, build=status.stage == "BUILD_ERROR") if has_log else []
        # An app may log an error and carry on, so only the last traceback can be the cause of the crash.
        last_error = re.split(r"(?<!exception:\n\n)(?<!occurred:\n\n)Traceback \(most", "\n".join(log))[-1]
        known = known_errors.find_in(last_error) or known_errors.find_in(summary[-20_000:])
        reason = f"{status.reason} {known.cause}" if known else status.reason
        if has_log and not log:
            is_old = not hasattr(self._api, "fetch_space_logs")
            need = "a newer huggingface_hub" if is_old else "a token with write access"
            reason += f" Its log could not be read. That needs {need}."
        details = {
            "known_error": known and known._asdict(),
            "log": (log or summary.splitlines())[-_SHOWN_LINES:],
        }
        return status._replace(reason=reason, details=details)

    def _end_of_log(self, name: str, build: bool) -> list[str]:
        lines: deque[str] = deque(maxlen=_LOG_LINES)

        def read() -> None:
            with contextlib.suppress(HubFailed), _asking():
                for entry in self._api.fetch_space_logs(name, build=build):
                    lines.extend(line[:2000] for line in without_terminal_codes(entry).splitlines() or [""])
                    if time.monotonic() > until:
                        break

        until = time.monotonic() + _LOG_S
        reader = threading.Thread(target=read, daemon=True)  # A log's stream may never end.
        reader.start()
        reader.join(_LOG_S)
        return list(lines.copy())


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    """Keep the token from following a redirect, and turn any failure into `HubFailed`."""
    hub_session.refuse_redirects()
    try:
        yield
    except HubFailed:
        raise
    except HfHubHTTPError as error:
        code = getattr(error.response, "status_code", None)
        raise HubFailed(f"The Hub answered {code}.{' Check HF_TOKEN.' * (code in (401, 403))}") from None
    except Exception as error:
        if (kind := type(error).__name__) == "TooManyRedirects":
            raise HubFailed(
                "The Hub answered with a redirect. If it was renamed, give its new name."
            ) from None
        raise HubFailed(f"The Hub could not be asked, or its answer could not be read ({kind}).") from None
