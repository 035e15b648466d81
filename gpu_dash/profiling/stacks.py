"""Reduces a thread's stack to what explains its time: the app's own lines, and the library calls beneath."""

from __future__ import annotations

import dis
import re
from collections.abc import Iterable
from types import FrameType

from ..core.profile import Frame, Profile, Stack
from ..core.source_files import is_app_file, is_gpu_dash_file, statement_at
from ..core.text import clip, without_tokens
from . import phase_rules

_PLUMBING_MODULES = {"threading", "concurrent.futures.thread", "contextlib", "asyncio.events", "runpy"}
_PLUMBING_NAMES = re.compile(r"_call_impl|decorate_context|^(inner|wrapped|wrapper|wrapped_\w+|new_forward)$")
_WAITS = {
    ("threading", "wait"),
    ("threading", "join"),
    ("threading", "_wait_for_tstate_lock"),
    ("concurrent.futures.thread", "_worker"),
    ("selectors", "select"),
}

_RESUME = dis.opmap.get("RESUME")

_MAX_KNOWN_FUNCTIONS = 20_000
_MAX_APP_FRAMES = 12
_MAX_LIBRARY_FRAMES = 8
_MAX_TEXT = 160
# With these bounds, a profile's JSON fits in a worker's shared memory.
_MAX_STACKS = 300
_MAX_FRAME_BYTES = 32_000
_ROOM_FOR_LINES = 1.5
"""Past those bounds, a new stack is cut down to its line. That goes on up to this many times the bounds."""


def line_frame(filename: str, line: int, name: str) -> Frame:
    """Return a line of code with its source. The source is kept because the next deploy changes the file."""
    source = without_tokens(" ".join(map(str.strip, statement_at(filename, line))).strip())
    return Frame(clip(filename, 3 * _MAX_TEXT), line, _clip(name), _clip(source))


def _clip(text: str) -> str:
    return clip(text, _MAX_TEXT)


class Function:
    """What the sampler needs to know about one function, worked out once."""

    __slots__ = ("code", "entry", "is_app", "is_shown", "is_waiting", "module", "name", "tag")

    def __init__(self, frame: FrameType) -> None:
        self.code = code = frame.f_code
        self.name: str = getattr(code, "co_qualname", code.co_name)
        self.module = module = str(frame.f_globals.get("__name__") or code.co_filename)
        self.is_app = is_app_file(code.co_filename)
        self.entry = code.co_code[::2].find(_RESUME) * 2 if self.is_app and _RESUME else -1
        """The offset of the instruction that enters the function."""
        self.is_waiting = (module, code.co_name) in _WAITS
        self.tag = None if self.is_app else phase_rules.tag_of_function(module, code.co_name, frame.f_globals)
        is_plumbing = module in _PLUMBING_MODULES or _PLUMBING_NAMES.search(code.co_name)
        self.is_shown = self.is_app or not (
            is_gpu_dash_file(code.co_filename) or (is_plumbing and not self.is_waiting)
        )


Site = tuple[Function, int]
"""A function, and the line that it is on. The line is 0 in a library."""

_functions: dict[int, Function] = {}
"""By the `id` of their code, which is slow to hash. Each `Function` keeps its code alive."""


def sites_of(frames: Iterable[FrameType]) -> tuple[Site, ...]:
    """Return the sites of the frames that are shown or that tell the phase. This runs for every sample."""
    sites: list[Site] = []
    for frame in frames:
        function = _functions.get(id(frame.f_code)) or _learn(frame)
        if function.is_app:
            # A thread often gives up the GIL as it enters a function. The time was then its caller's.
            if frame.f_lasti > function.entry or not sites:
                sites.append((function, frame.f_lineno or frame.f_code.co_firstlineno))
        elif function.is_shown or function.tag:
            sites.append((function, 0))
    return tuple(sites)


def _learn(frame: FrameType) -> Function:
    if len(_functions) >= _MAX_KNOWN_FUNCTIONS:
        _functions.clear()
    function = _functions[id(frame.f_code)] = Function(frame)
    return function


def has_app_line(sites: tuple[Site, ...]) -> bool:
    return any(line for _, line in sites)


class StackTable:
    """Adds each new stack to a profile, within fixed bounds."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._frame_numbers: dict[Site, int] = {}
        self._frame_bytes = 0
        self._stack_numbers: dict[tuple[tuple[Site, ...], str | None], int] = {}
        self._found: dict[tuple[Site, ...], tuple[int, Frame | None]] = {}

    def find(self, sites: tuple[Site, ...]) -> tuple[int, Frame | None]:
        """Return the stack's index in the profile, and its innermost line of the app's own code."""
        if (found := self._found.get(sites)) is None:
            if len(self._found) >= 10 * _MAX_STACKS:
                self._found.clear()
            found = self._found[sites] = self._add(sites)
        return found

    def _add(self, sites: tuple[Site, ...]) -> tuple[int, Frame | None]:
        lines, calls = _split_at_innermost_line([site for site in sites if site[0].is_shown])
        own_line = self._frame_of(lines[-1]) if lines else None
        tags = [function.tag for function, _ in sites if function.tag]
        phase = phase_rules.phase_of(tags, own_line.source if own_line else "")
        fullness = max(len(self._profile.stacks) / _MAX_STACKS, self._frame_bytes / _MAX_FRAME_BYTES)
        key = (*lines, *calls[:_MAX_LIBRARY_FRAMES]), phase
        if key not in self._stack_numbers and fullness >= 1:
            key = tuple(lines[-1:]), phase
        if key not in self._stack_numbers and fullness >= _ROOM_FOR_LINES:
            key = (), phase
        if key not in self._stack_numbers:
            self._stack_numbers[key] = len(self._profile.stacks)
            self._profile.stacks.append(Stack(tuple(map(self._number_of, key[0])), phase, 0))
        return self._stack_numbers[key], own_line

    def _number_of(self, site: Site) -> int:
        if site not in self._frame_numbers:
            self._profile.frames.append(frame := self._frame_of(site))
            self._frame_numbers[site] = len(self._profile.frames) - 1
            self._frame_bytes += len(ascii(tuple(frame)))
        return self._frame_numbers[site]

    def _frame_of(self, site: Site) -> Frame:
        function, line = site
        if (number := self._frame_numbers.get(site)) is not None:
            return self._profile.frames[number]
        if line:
            return line_frame(function.code.co_filename, line, function.name)
        return Frame(_clip(function.module), 0, _clip(function.name))


def _split_at_innermost_line(sites: list[Site]) -> tuple[list[Site], list[Site]]:
    """Return the sites down to the app's innermost line, and the library's functions beneath that line.

    Between two of the app's lines, only the library function that the app called is kept. If the decorated
    function is itself a library's, its first line stands for the app's.
    """
    own = [index for index, (_, line) in enumerate(sites) if line]
    if not own:
        return [(function, function.code.co_firstlineno) for function, _ in sites[:1]], sites[1:]
    lines = [sites[index] for index in range(own[0], own[-1] + 1) if sites[index][1] or sites[index - 1][1]]
    if len(lines) > _MAX_APP_FRAMES:
        del lines[_MAX_APP_FRAMES // 2 : -_MAX_APP_FRAMES // 2]
    return lines, sites[own[-1] + 1 :]
