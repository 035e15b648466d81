"""Turns an exception, or the stack of a running function, into the text that is stored with a call."""

from __future__ import annotations

import itertools
import textwrap
import traceback
from collections.abc import Iterator
from types import FrameType

from .source_files import is_gpu_dash_file, is_library_file, statement_at
from .text import clip, storable, without_tokens

LED_TO = "\n\nwhich led to:\n\n"
"""What stands between a cause's frames and its error's, in a stored traceback."""
_MAX_FRAMES = 30
_MAX_TRACEBACKS = 3
_MAX_CAUSES = 5
_MAX_CHAINED = 1500
"""The most characters that the messages of an error's causes have together."""


def message_of(error: BaseException) -> str:
    try:
        message = getattr(error, "message", None)  # str() of a gr.Error adds quotes.
        return clip(str(message if isinstance(message, str) else error))
    except Exception:
        return "(the error's message could not be read)"


def format_traceback(error: BaseException) -> str | None:
    """Format the frames of an error and its causes, oldest first, without their messages."""
    parts = [
        _format(traceback.extract_tb(link.__traceback__)) + type(link).__name__
        for link in itertools.islice(chain_of(error), _MAX_TRACEBACKS)
    ]
    return LED_TO.join(reversed(parts))


def format_causes(error: BaseException) -> str | None:
    """Format the types and messages of an error's causes, one a line, from the outermost cause inwards."""
    causes = list(itertools.islice(chain_of(error), 1, 1 + _MAX_CAUSES))
    lines = (f"{type(cause).__name__}: {' '.join(message_of(cause).split())}" for cause in causes)
    return "\n".join(clip(line.removesuffix(": "), _MAX_CHAINED // len(causes)) for line in lines) or None


def chain_of(error: BaseException) -> Iterator[BaseException]:
    """Yield an error and then its causes, as Python's own traceback finds them."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ if link.__cause__ is not None or link.__suppress_context__ else link.__context__


def format_stack(frames: list[FrameType]) -> str | None:
    """Format the stack of a running function, without gpu_dash's own frames."""
    return (
        _format(traceback.StackSummary.extract((frame, frame.f_lineno) for frame in frames)).rstrip() or None
    )


def _format(frames: list[traceback.FrameSummary]) -> str:
    user_frames = [frame for frame in frames if not is_gpu_dash_file(frame.filename)]
    kept = user_frames[-_MAX_FRAMES:]
    if all(is_library_file(frame.filename) for frame in kept):  # Failures are grouped by the app's own line.
        kept[:0] = [frame for frame in user_frames if not is_library_file(frame.filename)][-1:]
    return storable("".join(map(_format_frame, kept)))


def _format_frame(frame: traceback.FrameSummary) -> str:
    """Format a frame. The app's own gets all the lines of a long call, as any argument may be at fault."""
    lines = [] if is_library_file(frame.filename) else statement_at(frame.filename, frame.lineno or 0)
    if len(lines) < 2:
        return traceback.format_list([frame])[0]
    source = "    " + without_tokens(textwrap.dedent("\n".join(lines))).replace("\n", "\n    ")
    return f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n{source}\n'
