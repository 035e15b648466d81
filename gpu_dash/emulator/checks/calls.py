"""Watches each call in a worker, for changes that are lost and for errors that are the emulator's own."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ...core.source_files import is_gpu_dash_file
from .. import lacks
from .lost_writes import LostWrites

Function = Callable[..., Any]

_is_watching = threading.Event()


def watch_spaces_functions() -> None:
    """Watch the functions that the app decorates with `spaces.GPU`. gpu_dash's worker watches its own."""
    wrappers = importlib.import_module("spaces.zero.wrappers")
    for name in ("regular_function_wrapper", "generator_function_wrapper"):
        setattr(wrappers, name, functools.partial(_wrap_watched, getattr(wrappers, name)))


def _wrap_watched(wrap: Function, task: Function, *args: Any, **kwargs: Any) -> Any:
    if inspect.isfunction(task) and is_gpu_dash_file(task.__code__.co_filename):
        return wrap(task, *args, **kwargs)
    run = stream if inspect.isgeneratorfunction(task) else call

    def run_task(*args: Any, **kwargs: Any) -> Any:
        return run(functools.partial(task, *args, **kwargs), task, args, kwargs)

    # A partial has no name of its own, so Gradio names the endpoint as it would for `task`.
    return wrap(functools.update_wrapper(functools.partial(run_task), task), *args, **kwargs)


def call(bound: Callable[[], Any], function: Function, args: Any, kwargs: Any) -> Any:
    """Return `bound()`, which calls `function` with these arguments."""
    with _Watch(function, args, kwargs) as watch:
        return watch.note_output(bound())


def stream(bound: Callable[[], Any], function: Function, args: Any, kwargs: Any) -> Iterator[Any]:
    """Yield the items of `bound()`, which calls the generator `function` with these arguments."""
    with _Watch(function, args, kwargs) as watch, contextlib.closing(bound()) as items:
        yield from map(watch.note_output, items)


class _Watch:
    """Watches the outermost call. A nested call shares its caller's objects, so it loses nothing.

    Looking into the app's objects can raise anything. That only ends the search for lost changes.
    """

    def __init__(self, function: Function, args: Any, kwargs: Any) -> None:
        self._is_outermost, self._writes = not _is_watching.is_set(), None
        if self._is_outermost:
            with contextlib.suppress(Exception):
                self._writes = LostWrites(function, args, kwargs)

    def __enter__(self) -> _Watch:
        _is_watching.set()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_outermost:
            _is_watching.clear()
        if error is not None:
            lacks.warn_if_emulator_limit(error)
        elif self._writes is not None:
            with contextlib.suppress(Exception):
                self._writes.warn()

    def note_output(self, output: Any) -> Any:
        if self._writes is not None:
            try:
                self._writes.note_output(output)
            except Exception:
                self._writes = None
        return output
