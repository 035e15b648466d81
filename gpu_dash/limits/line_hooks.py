"""Runs a callback inside another thread, before each line that the thread executes.

An exception from the callback is raised in the thread at that line, so the callback knows exactly where it
will be raised. `PyThreadState_SetAsyncExc` cannot promise that: its exception waits for the interpreter's
next check, which is often the first step of an `__exit__`. That `__exit__` is then skipped.
"""

from __future__ import annotations

import ctypes
import dis
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType

Callback = Callable[[FrameType], None]

if sys.version_info >= (3, 12):
    _EVENTS = (sys.monitoring.events.LINE, sys.monitoring.events.CALL, sys.monitoring.events.JUMP)
    _TOOL_IDS = (4, 3, 5, 2, 1, 0)
    """The `sys.monitoring` ids to try. The first two are not reserved for any kind of tool."""

    _lock = threading.RLock()
    _hooks: dict[int, LineHook] = {}
    _tool: int | None = None

    class LineHook:
        """A line hook for the thread that creates it, built on `sys.monitoring`."""

        def __init__(self) -> None:
            self.callback: Callback | None = None
            self._thread_id = threading.get_ident()
            self._codes: set[CodeType] = set()

        def install(self, callback: Callback, frames: list[FrameType]) -> None:
            """Hook the functions that are running in `frames`. Other code keeps its full speed."""
            with _lock:
                self.callback, _hooks[self._thread_id] = callback, self
                for frame in frames:
                    self._codes.add(frame.f_code)
                    sys.monitoring.set_local_events(_tool_id(), frame.f_code, sum(_EVENTS))

        def remove(self) -> None:
            if self.callback is None:
                return
            with _lock:
                if _hooks.get(self._thread_id) is self:
                    del _hooks[self._thread_id]
                for code in self._codes.difference(*(hook._codes for hook in _hooks.values())):
                    sys.monitoring.set_local_events(_tool_id(), code, 0)
                self.callback, self._codes = None, set()

    def _tool_id() -> int:
        global _tool
        if _tool is None:
            tool = next(tool for tool in _TOOL_IDS if sys.monitoring.get_tool(tool) is None)
            sys.monitoring.use_tool_id(tool, "gpu_dash")
            for event in _EVENTS:
                sys.monitoring.register_callback(tool, event, _on_event)
            _tool = tool
        return _tool

    def _on_event(*_: object) -> None:
        if (hook := _hooks.get(threading.get_ident())) is not None and (callback := hook.callback):
            callback(sys._getframe(1))

    def reset_after_fork() -> None:
        global _lock
        _lock = threading.RLock()
        for hook in list(_hooks.values()):
            hook.remove()

else:
    # Declare separate prototypes, because those on `ctypes.pythonapi` are shared with other libraries.
    _thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    _set_trace = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)(
        ("_PyEval_SetTrace", ctypes.pythonapi)
    )
    _IS_TRUE = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p)

    def reset_after_fork() -> None:
        """Do nothing: a trace function belongs to its thread, and the fork did not copy that thread."""

    class LineHook:
        """A line hook for the thread that creates it, built on the thread's trace function.

        Only a C function can be set as another thread's trace function, and a ctypes callback cannot raise.
        So the trace function is `PyObject_IsTrue`, which calls this hook's `__bool__` and passes its
        exception on.
        """

        def __init__(self) -> None:
            self.callback: Callback | None = None
            self._state = _thread_state()
            self._earlier_trace = sys.gettrace()

        def install(self, callback: Callback, frames: list[FrameType]) -> None:
            """Hook all of the thread's code. The thread must be alive."""
            self.callback = callback
            for frame in frames[-1:]:
                if "JUMP" in dis.opname[frame.f_code.co_code[frame.f_lasti]]:
                    # Trace each instruction: a one-line `while True: pass` produces no line events.
                    frame.f_trace_opcodes = True
            _set_trace(self._state, _IS_TRUE, self)

        def remove(self) -> None:
            """Restore the thread's earlier trace function. Only the hooked thread may call this."""
            if self.callback is not None:
                self.callback = None
                sys.settrace(self._earlier_trace)

        def __bool__(self) -> bool:
            if (callback := self.callback) is not None:
                callback(sys._getframe(1))
            return False

        def __call__(self, *_: object) -> None:
            """Do nothing. This method only makes the hook callable.

            While the hook is installed, `sys.gettrace()` returns this object. Code that saves it and passes
            it to `sys.settrace()` later makes Python call it as a trace function.
            """
