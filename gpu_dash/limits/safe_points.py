"""Decides whether a thread can be interrupted where it is, without leaving a lock held or a torch mode on."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FrameType

CLEANUP_DELAY_S = 0.4
"""How long one piece of clean-up code can delay an interrupt. A worker is killed soon after this."""
_IMPORT_DELAY_S = 60.0
"""How long an import can delay an interrupt. A half-imported package can break every later import of it."""
_LONGEST_STEP_S = 0.1
"""The most that one step, such as a wait in C code, counts towards `CLEANUP_DELAY_S`.

Without this cap, one slow step would use up the time, and the clean-up after it would be interrupted.
"""

_CLEANUP_NAMES = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__del__", "acquire", "release"}
_UNSAFE_MODULES = {"threading", "queue", "logging", "weakref", "_weakrefset"}
"""These modules hold locks that all threads share, or run as callbacks that would swallow the exception."""
_IMPORTING = "<frozen importlib._bootstrap>"
_STARTS_WORK = ("LOAD_", "CALL", "BUILD_", "PUSH_NULL", "FOR_ITER", "EXTENDED_ARG")
_ENDS_HANDLER = ("RERAISE", "RAISE_VARARGS", "RETURN_", "POP_EXCEPT")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class CleanupDelay:
    """Delays an interrupt while a thread is in clean-up code. Each piece of that code has a time limit."""

    def __init__(self) -> None:
        self._held_s: dict[Hashable, float] = {}
        self._asked_at = 0.0

    def applies(self, frames: Iterable[FrameType], now: float) -> bool:
        """Return whether any of these frames is in clean-up code that may still delay an interrupt."""
        step_s, self._asked_at = min(now - self._asked_at, _LONGEST_STEP_S), now
        earlier = self._held_s
        self._held_s = {
            part: earlier[part] + step_s if part in earlier else 0.0
            for frame in frames
            for part in _cleanup_at(frame)
        }
        return any(
            held_s < (_IMPORT_DELAY_S if part is _IMPORTING else CLEANUP_DELAY_S)
            for part, held_s in self._held_s.items()
        )


def starts_work(frame: FrameType) -> bool:
    """Return whether the frame's next instruction is an ordinary one, such as a load or a call.

    An exception at another instruction, such as the one for `try:`, can skip the handlers around it.
    """
    return frame.f_lasti >= 0 and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_STARTS_WORK)


def _cleanup_at(frame: FrameType) -> Iterator[Hashable]:
    """Yield a key for each piece of clean-up code that this frame is in."""
    code = frame.f_code
    if code.co_filename == _IMPORTING:
        yield _IMPORTING
    elif code.co_name in _CLEANUP_NAMES:
        yield code
    elif frame.f_globals.get("__name__") in _UNSAFE_MODULES:
        if code.co_name != "run":  # `Thread.run` is at the bottom of a helper thread's stack.
            yield code
    else:
        blocks = _cleanup_lines(code)
        yield from ((code, lines) for lines in blocks if frame.f_lineno in lines)
        if not blocks and "acquire" in code.co_names and "release" in code.co_names:
            # This code takes a lock with no `finally` to release it, as tqdm does to draw its bars.
            yield code


@functools.lru_cache(maxsize=1024)
def _cleanup_lines(code: CodeType) -> set[range]:
    """Return the lines of each `finally` body and `with` header. They come from bytecode, not source."""
    if not getattr(code, "co_exceptiontable", True):
        return set()
    steps = list(dis.get_instructions(code))
    index_at = {step.offset: index for index, step in enumerate(steps)}
    if sys.version_info >= (3, 11):
        handlers = [index + 1 for index, step in enumerate(steps) if step.opname == "PUSH_EXC_INFO"]
    else:
        handlers = [
            index_at[step.argval]
            for step in steps
            if step.opname.startswith("SETUP_") and step.opcode in _JUMPS
        ]
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    blocks = set()
    for start in handlers:
        if not _is_except_clause(steps[start:]):
            lines = {line for step in _reachable(steps, index_at, start) if (line := line_at[step.offset])}
            if lines:
                blocks.add(range(min(lines), max(lines) + 1))
    return blocks


def _is_except_clause(steps: list[dis.Instruction]) -> bool:
    """Return whether a handler is an `except` clause. Those begin by dropping or matching the exception."""
    # `END_ASYNC_FOR` catches the end of an `async for` loop.
    if steps[0].opname in ("POP_TOP", "DUP_TOP", "END_ASYNC_FOR"):
        return True
    for step in steps:
        if step.opcode in _JUMPS or step.opname.startswith((*_ENDS_HANDLER, "CHECK_")):
            return step.opname.startswith("CHECK_")
    return False


def _reachable(steps: list[dis.Instruction], index_at: dict[int, int], start: int) -> list[dis.Instruction]:
    """Return the instructions of the handler that begins at `start`."""
    seen, pending = set(), [start]
    while pending:
        index = pending.pop()
        if index in seen or index >= len(steps):
            continue
        seen.add(index)
        step = steps[index]
        if step.opcode in _JUMPS:
            pending.append(index_at[step.argval])
        if not step.opname.startswith((*_ENDS_HANDLER, *_ALWAYS_JUMPS)):
            pending.append(index + 1)
    return [steps[index] for index in seen]
