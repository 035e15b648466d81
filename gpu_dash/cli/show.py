"""`gpu-dash show`: prints all that is known about one stored call."""

from __future__ import annotations

import argparse
import json
import shlex
from collections.abc import Iterator
from typing import Any

from ..core import call_ids
from ..core.profile import Frame
from ..core.text import printable
from ..errors import GPUDashError
from ..history import Store, StoredCall, paths, search
from ..history.rows import RECORD_FIELDS
from ..insights.explain import inputs
from ..insights.explain.call import Explanation, explain
from . import common

_MAX_LINES = 15
_MAX_LISTED_IDS = 5
_CURVE_WIDTH = 60
_BARS = "▁▂▃▄▅▆▇█"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_id_argument(parser)
    common.add_json_option(parser)
    common.add_history_options(parser)
    parser.set_defaults(run=_show)


def add_id_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the call's id, or its first digits, as in a toast")


def _show(arguments: argparse.Namespace) -> int:
    with common.open_history(arguments) as (settings, stored):
        call = find_call(stored.store, arguments)
        found = explain(stored.store, call, paths.inputs_folders(settings, arguments.emulated))
    common.print_result(arguments, _as_json(found), as_text(found, _replay_command(call, arguments)))
    return 0


def _replay_command(call: StoredCall, arguments: argparse.Namespace) -> str:
    words = ["gpu-dash", "replay", call.id]
    for flag, folder in (("--home", arguments.home), ("--archive", arguments.archive)):
        words += [flag, folder] if folder else []
    return shlex.join([*words, "--emulated"] if arguments.emulated else words)


def find_call(store: Store, arguments: argparse.Namespace) -> StoredCall:
    """Return the one call that the command's ID names, or raise GPUDashError."""
    typed = arguments.id.strip()
    prefix = call_ids.id_in(typed) or typed.lower()
    calls = search.calls_with_id(store, prefix, _MAX_LISTED_IDS) if prefix else []
    if len(calls) > 1:
        ids = ", ".join(printable(call.id) for call in calls)
        raise GPUDashError(
            f"The ids of several calls begin with {prefix!r}, such as {ids}. Give more digits."
        )
    if not calls:
        hint = "" if arguments.emulated else " If it ran on the emulator, add --emulated."
        raise GPUDashError(f"No stored call has an id that begins with {prefix[:40]!r}.{hint}")
    return calls[0]


def _as_json(found: Explanation) -> dict[str, Any]:
    profile = found.profile
    vram = None if profile is None else profile.vram
    given = {name: _plain(value) for name, value in found.figures.items()} | (found.arguments or {})
    return {
        "call": {name: getattr(found.call, name) for name in RECORD_FIELDS},
        "cure": found.cure,
        "began_in": found.began_in and found.began_in.id,
        "phases": [{"name": name, "seconds": round(seconds, 4)} for name, seconds in found.phases.items()],
        "time_by_line": [
            _place(line.frame) | {"seconds": round(line.seconds, 4), "library_call": line.library_call}
            for line in found.lines
        ],
        "memory_by_line": [
            _place(holder.frame) | {"mb": holder.mb, "earlier_calls_mb": holder.earlier_mb}
            for holder in (vram.holders if vram else ())
        ],
        "memory_curve": [{"seconds": at_s, "mb": mb} for at_s, mb in (profile.curve if profile else ())],
        "inputs": given or None,
        "output": found.output,
        "quota_left_s": found.call.quota_left_s,
        "notes": [
            *filter(None, [*found.notes, found.vram_note, found.shared_inputs, found.arguments_problem])
        ],
    }


def _place(frame: Frame) -> dict[str, Any]:
    return {"file": frame.file, "line": frame.line, "source": frame.source}


def _plain(figure: float) -> float:
    return int(figure) if figure == int(figure) else figure


def as_text(found: Explanation, replay_command: str = "") -> str:
    """Return the explanation for a terminal. Control characters in it are escaped."""
    sections = {
        "What went wrong": _failure(found),
        "Phases": (f"{seconds:8.2f} s  {name}" for name, seconds in found.phases.items()),
        "Time by line": _time_by_line(found),
        "Memory": _memory(found),
        "Inputs": _inputs(found, replay_command),
        "Output": (found.output or "").splitlines(),
    }
    return "\n".join(map(printable, [*_summary(found.call), *common.section_lines(sections)]))


def _summary(call: StoredCall) -> Iterator[str]:
    when = common.utc_time(call.started_at)
    yield f"{call.function}: {call.outcome}{f' ({call.cause})' if call.cause else ''}"
    yield f"Call {call.id}, at {when}, from {call.source}{f', on {call.device}' if call.device else ''}"
    if call.deploy is not None:
        yield f"Deploy {call.deploy}"
    times = {
        "in Gradio's queue": call.queue_s,
        "waiting": call.wait_s,
        "cold start": call.startup_s or None,
        "running": call.run_s,
    }
    if known := [f"{seconds:,.2f} s {name}" for name, seconds in times.items() if seconds is not None]:
        yield ", ".join(known) + (
            f" (limit {call.time_limit_s:g} s)" if call.run_s and call.time_limit_s else ""
        )
    if call.quota_left_s is not None:
        yield f"The visitor had {call.quota_left_s:g} s of quota left, and the call asked for more."


def _failure(found: Explanation) -> Iterator[str]:
    call = found.call
    if found.cure is None:
        return
    if call.error is not None:
        yield from ": ".join(filter(None, [call.error_type, call.error])).splitlines()
        yield from (f"Caused by {cause}" for cause in (call.chained_error or "").splitlines())
    elif call.error_type:
        yield f"{call.error_type}. Its message and the call's output are stored only with store_error_text."
    yield from (call.traceback or "").splitlines()
    if not call.traceback and found.profile and (line := found.profile.last_line):
        yield f"Last seen at {line.place}: {line.source}"
    if (deploy := found.began_in) is not None:
        yield f"This failure began in deploy {deploy.id}: {deploy.summary}."
    yield from filter(None, [found.shared_inputs, f"What to try: {found.cure}"])


def _time_by_line(found: Explanation) -> Iterator[str]:
    lines, run_s = found.lines, found.profiled_s or 1
    for frame, seconds, library_call in lines[:_MAX_LINES]:
        beneath = f"  -> {library_call}" if library_call else ""
        yield f"{seconds:8.2f} s {100 * seconds / run_s:4.0f} %  {frame.place}  {frame.source}{beneath}"
    if len(lines) > _MAX_LINES:
        yield f"And {len(lines) - _MAX_LINES} quicker lines, which --json lists."
    yield from found.notes if lines else [found.why_no_lines]


def _memory(found: Explanation) -> Iterator[str]:
    call, profile = found.call, found.profile
    if call.peak_memory_mb is not None:
        limit = f" of {call.memory_limit_mb:,.0f} MB" if call.memory_limit_mb else ", no limit"
        yield f"Peak {'at least ' * call.memory_shared}{call.peak_memory_mb:,.0f} MB{limit}"
    if profile is not None and max((mb for _, mb in profile.curve), default=0) >= 1:
        yield f"{_sparkline(profile.curve)}  over {profile.curve[-1][0]:,.2f} s"
    if profile is not None and profile.vram is not None:
        for frame, mb, earlier_mb, earlier_calls in profile.vram.holders:
            earlier = (
                f"  ({earlier_mb:,.0f} MB left by earlier calls: {earlier_calls})" if earlier_calls else ""
            )
            yield f"{mb:8,.0f} MB  {frame.place}  {frame.source}{earlier}"
        yield str(found.vram_note)


def _sparkline(curve: list[tuple[float, float]]) -> str:
    """Draw the highest memory in each of `_CURVE_WIDTH` equal steps. A point covers the time before it."""
    highest, step_s, since_s = max(mb for _, mb in curve), curve[-1][0] / _CURVE_WIDTH or 1, 0.0
    levels: dict[int, float] = {}
    for until_s, mb in curve:
        for step in range(int(since_s / step_s), int(until_s / step_s) + 1):
            levels[step] = max(mb, levels.get(step, 0))
        since_s = until_s
    return "".join(_BARS[round(max(0, mb) / highest * (len(_BARS) - 1))] for mb in levels.values())


def _inputs(found: Explanation, replay_command: str) -> Iterator[str]:
    if found.arguments is None:
        yield from (f"{name} = {inputs.number(value)}" for name, value in found.figures.items())
        yield from filter(None, [found.arguments_problem])
    else:
        yield from (
            f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in found.arguments.items()
        )
        yield f"To run it again: {replay_command}"
