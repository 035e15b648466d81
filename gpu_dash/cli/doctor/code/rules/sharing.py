"""Finds data that the app expects to share between processes, and files that visitors share by mistake."""

from __future__ import annotations

import ast
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ... import Finding
from ..tracing.handlers import STATE
from ..tracing.records import Access, Call, GpuCall, Place, Trace
from ..tracing.tensors import loads_weights
from ..tracing.values import Constant, Scope, Slot, constant, depends_on_input
from .wording import finding, first_of_each, run_by

_WRITER = re.compile(r"save|write|export|^to_|to_file|dump", re.IGNORECASE)
_FILE_NAME = re.compile(r"[^\n]{1,200}\.\w{2,5}")
_MAX_READERS = 20


def check(trace: Trace) -> Iterator[Finding]:
    accesses = _Accesses(trace)
    yield from _lost_writes(trace, accesses)
    yield from _unseen_writes(trace, accesses)
    yield from _fixed_output_paths(trace)


def _function_of(place: Place) -> object:
    """Return the GPU function that runs the line, each of which has its own worker, or else the handler."""
    return place.gpu_call.function if place.gpu_call else place.handler and place.handler.function


class _Accesses:
    """Finds who else reads a slot that is written."""

    def __init__(self, trace: Trace) -> None:
        self._last_reads = defaultdict[Slot, dict[object, Access]](dict)
        written = {write.slot for write in trace.writes}
        writers = {(write.slot, _function_of(write.place)) for write in trace.writes}
        self.resets = {
            (write.slot, _function_of(write.place)) for write in trace.writes if not write.accumulates
        }
        """The slots that a function sets afresh, and does not only add to, each with that function."""
        for read in [] if trace.stopped_at else trace.reads:  # A reader's own write may not have been seen.
            if read.slot in written and (read.slot, _function_of(read.place)) not in writers:
                self._last_reads[read.slot][_function_of(read.place)] = read

    def reads_by_others(self, write: Access) -> Iterator[Access]:
        """Yield the reads by the functions that do not write the slot themselves, as users of a cache do."""
        return itertools.islice(self._last_reads[write.slot].values(), _MAX_READERS)


def _distinct(writes: Iterable[Access]) -> list[Access]:
    changes = (write for write in writes if write.is_change)
    return first_of_each(changes, lambda write: (write.slot, _function_of(write.place), write.accumulates))


def _lost_writes(trace: Trace, accesses: _Accesses) -> Iterator[Finding]:
    lost = [
        (write, call, consequence)
        for write in _distinct(trace.writes)
        if (call := write.place.gpu_call) and write.target.serial < call.serial
        if write.target not in call.returned and (consequence := _consequence(write, call, trace, accesses))
    ]
    loading_lines = {call.place[:2] for call in trace.calls if loads_weights(call)}
    for write, call, consequence in first_of_each(lost, lambda found: found[1].function):
        text = f"{call.function.name} changes {write.label} in the GPU worker, which has only a copy of it."
        cure = "Return the new value, and store it outside the decorated function or in a gr.State output."
        if write.place[:2] in loading_lines:
            cure = "Load it at module level, where the app and every worker see it."
        yield finding("warning", "lost-write", write.place, f"{text} {consequence}", cure)


def _consequence(write: Access, call: GpuCall, trace: Trace, accesses: _Accesses) -> str | None:
    """Return how the loss of a write shows, or None if the write may be a cache or a scratch value."""
    if write.target.origin == STATE:
        return "The visitor's gr.State keeps its old value."
    is_shared = trace.is_shared(write.target)
    for read in accesses.reads_by_others(write):
        if is_shared or read.serial > write.serial:
            return f"{run_by(read.place)} still reads the old value, at {read.place.file}:{read.place.line}."
    is_total = (write.slot, call.function) not in accesses.resets and write.target not in trace.searched
    if is_shared and (is_total or _is_only_stored(write)) and _is_written_by(call, write):
        when = "call" if write.target in call.copied else "worker"
        return f"The change is lost when the {when} ends."
    return None


def _is_only_stored(write: Access) -> bool:
    """Return whether the write is to a global that its own file never reads, so that it is no cache."""
    if not isinstance(write.target, Scope) or (module := write.target.module) is None:
        return False
    return write.label not in _names_read(module.tree)


@functools.lru_cache(maxsize=8)
def _names_read(tree: ast.Module) -> set[str]:
    nodes = list(ast.walk(tree))
    read = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load)]
    read += [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    return {node.id for node in read if isinstance(node, ast.Name)}


def _is_written_by(call: GpuCall, write: Access) -> bool:
    """Return whether the write is in the GPU function's file. A model's own code keeps scratch values."""
    return write.place.file == call.function.file and getattr(write.target, "kind", "") != "model"


def _unseen_writes(trace: Trace, accesses: _Accesses) -> Iterator[Finding]:
    in_web_process = [w for w in trace.writes if not w.place.gpu_call and trace.is_shared(w.target)]
    callers = {call.place.handler for call in trace.gpu_calls}
    reused = {function for function, place in trace.gpu_functions if place.handler is None}
    changing = [
        write
        for write in in_web_process
        if (depends_on_input(write.value) and getattr(write.value, "kind", "") != "model")
        or (constant(write.value) is True and write.place.handler not in callers and not write.place.reach)
    ]  # Any other write may happen only once, before the worker starts.
    unseen = [
        (write, read)
        for write in _distinct(changing)
        for read in accesses.reads_by_others(write)
        if (call := read.place.gpu_call) and call.function in reused and write.target not in call.copied
    ]
    for write, read in first_of_each(unseen, lambda pair: run_by(pair[0].place)):
        text = (
            f"{run_by(write.place)} changes {write.label} in the web process. A GPU worker that is already "
            f"running keeps the old value, and {run_by(read.place)} reads that at "
            f"{read.place.file}:{read.place.line}."
        )
        cure = "Pass the value to the decorated function as an argument."
        yield finding("warning", "stale-global", write.place, text, cure)


def _fixed_output_paths(trace: Trace) -> Iterator[Finding]:
    results = {handler: set(handler.results) for handler in trace.handlers}
    # A line's last call knows what earlier visitors may have changed, such as a counter in the file's name.
    last_calls = {(call.place[:3], call.method): call for call in trace.calls if _writes_a_file(call)}
    written = [
        (call, path)
        for call in last_calls.values()
        if call.place.handler
        for path in call.arguments.values()
        if path in results[call.place.handler] and _FILE_NAME.fullmatch(str(constant(path)))
    ]
    for call, path in first_of_each(written, lambda pair: run_by(pair[0].place)):
        text = (
            f"{run_by(call.place)} writes every visitor's result to {constant(path)}. When calls overlap, "
            "one visitor can get another's file."
        )
        cure = "Make a new path for each call, with tempfile.NamedTemporaryFile(suffix=…, delete=False)."
        yield finding("warning", "fixed-output-path", call.place, text, cure)


def _writes_a_file(call: Call) -> bool:
    mode = call.arguments.get(1, "mode")
    if call.method == "open":
        return isinstance(mode, Constant) and str(mode.value).startswith("w")
    return bool(_WRITER.search(call.method))
