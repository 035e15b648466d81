"""The options of `gpu-dash status`, and its output as text."""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ...core.text import printable
from ...errors import GPUDashError
from .. import common
from .result import BROKEN

_NOT_KNOWN = 3
"""The exit status if no target is broken, but one could not be checked or a change could not be posted."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a URL, a Space as owner/name, or an owner (default: the app in this folder)"
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=about)
    parser.add_argument("--notify", action="store_true", help="post changes to GPU_DASH_WEBHOOK_URL")
    common.add_json_option(parser)
    common.add_history_options(parser)
    parser.set_defaults(run=_status)


def _status(arguments: argparse.Namespace) -> int:
    from . import local, notify, targets  # They import huggingface_hub and NumPy, which take a while.

    settings = common.settings_for(arguments)
    if arguments.notify and settings.webhook_url is None:
        raise GPUDashError("--notify needs the webhook's address in GPU_DASH_WEBHOOK_URL.")
    names = arguments.targets or filter(None, [local.space_of_folder(settings, arguments.emulated)])
    named = [targets.parse(name) for name in names]
    with_details = len(named) < 2 and all(target.kind != "owner" for target in named)
    if named:
        statuses = targets.check(named, settings.token, with_details)
    else:
        statuses = [local.find_status(arguments, settings)]
    spaces = [status.as_json(with_details) for status in statuses]
    lines = [*_table(spaces), *(_details(spaces[0]) if with_details else ())]
    common.print_result(arguments, {"spaces": spaces}, "\n".join(map(printable, lines)))
    is_posted = True
    if arguments.notify and settings.webhook_url:
        is_posted = notify.post_changes(statuses, settings, settings.webhook_url)
    if any(status.verdict in BROKEN for status in statuses):
        return 1
    return 0 if is_posted and all(status.verdict != "unknown" for status in statuses) else _NOT_KNOWN


def _table(spaces: Sequence[dict[str, Any]]) -> Iterator[str]:
    width = max(len(space["target"]) for space in spaces)
    return (f"{space['target']:<{width}}  {space['verdict']:<8}  {space['reason']}" for space in spaces)


def _details(space: dict[str, Any]) -> Iterator[str]:
    sections = {
        "What to try": [space["known_error"]["cure"]] if space["known_error"] else [],
        "The end of its log": space["log"],
        "Top failures of the last 24 hours": [line for each in space["failures"] for line in _failure(each)],
        "Last deploy": list(_deploy(space["deploy"])) if space["deploy"] else [],
        "Advice": [line for each in space["advice"] for line in _advice(each)],
    }
    yield from common.section_lines(sections)
    if space["note"]:
        yield from ("", str(space["note"]))


def _failure(failure: dict[str, Any]) -> Iterator[str]:
    what = ", ".join(str(failure[key]) for key in ("outcome", "error_type", "cause") if failure[key])
    yield f"{failure['calls']} x {failure['function']}: {what}" + (
        f", at {failure['place']}" if failure["place"] else ""
    )
    began = f"It began in deploy {failure['began_in']}. " if failure["began_in"] else ""
    yield f"  {began}Its last call is {str(failure['last_call'])[:8]}."
    yield f"  {failure['cure']}"


def _deploy(deploy: dict[str, Any]) -> Iterator[str]:
    when = ""
    with contextlib.suppress(TypeError, ValueError, OverflowError, OSError):
        when = time.strftime(", at %Y-%m-%d %H:%M UTC", time.gmtime(float(deploy["started_at"])))
    yield f"{deploy['id']}{when}: {deploy['summary']}"
    yield from (f"Regression: {regression['reason']}" for regression in deploy["regressions"])
    yield from (
        f"To undo it, in {each['pin_in']}: {each['pin']}" for each in deploy["changes"] if each["pin"]
    )


def _advice(item: dict[str, Any]) -> Iterator[str]:
    yield f"{item['function']}: {item['title']}" if item["function"] else str(item["title"])
    if item["paste"]:
        yield f"  In {item['paste_in']}: {item['paste']}"
