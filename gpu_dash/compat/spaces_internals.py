"""Every use of the private names of `spaces`, the ZeroGPU client, and every patch of it.

A test fails when one of these names moves. At run time, a name that is missing, has changed or raises turns
off only the feature that needs it, with a warning.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import logging
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from ..core import environment
from ..core.records import Outcome
from . import torch_internals
from .private_names import optional, private_name


def load() -> None:
    importlib.import_module("spaces")


def gpu(function: Callable[..., Any], duration: Callable[..., int | None], size: str | None) -> Any:
    """Return `function` decorated with `spaces.GPU`."""
    import spaces

    # Older releases take no size.
    decorated = spaces.GPU(function, duration=duration, **({} if size is None else {"size": size}))
    cache = private_name("spaces.zero.decorator", "decorated_cache", "freeing per-request functions")
    if cache is not None:
        with optional("freeing per-request functions"):
            # The cache would keep every function alive. At launch, the client checks only that the cache is
            # not empty, so one dummy entry is enough.
            cache[load] = load
            cache.pop(function, None)
            cache.pop(decorated, None)
    return decorated


def in_worker() -> bool:
    """Return whether this process is a `spaces.GPU` worker, which already holds a GPU."""
    return private_name("spaces.zero.wrappers", "forked", "calls nested in spaces.GPU") is True


def cuda_placeholders() -> Any:
    """Return a mapping from each placeholder tensor on `cuda` to its real values.

    A placeholder is the empty tensor that `spaces` returns for `.to("cuda")` outside a worker. The values
    become `None` at launch, when the client packs them to disk.
    """
    if "torch" not in sys.modules:
        return {}
    placeholders = private_name(
        "spaces.zero.torch.patching", "cuda_aliases", "special handling of weights on cuda"
    )
    return placeholders if isinstance(placeholders, Mapping) else {}


def torch_modes() -> list[Any]:
    """Return the client's torch modes, in which `.to("cuda")` returns a placeholder tensor."""
    if "torch" not in sys.modules:
        return []
    feature = "results that move to cuda as they are unpickled"
    modes = [
        private_name("spaces.zero.torch.patching", "function_mode", feature),
        private_name("spaces.zero.torch.patching", "dispatch_mode", feature),
    ]
    return [mode for mode in modes if mode is not None]


def in_torch_modes() -> bool:
    """Return whether the client's torch modes are active on this thread.

    They are always active on the thread that imported `spaces`.
    """
    with contextlib.suppress(Exception):
        stack = torch_internals.function_modes()
        return bool(stack) and any(mode in stack for mode in torch_modes())
    return "torch" in sys.modules and threading.current_thread() is threading.main_thread()


class Request:
    """Tracks one call's request to ZeroGPU's scheduler.

    The `spaces` client does not expose a request's progress, so our patches of the client set these fields.
    """

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        self.is_wanted = is_wanted
        self.token: str | None = None
        self.on_grant: Callable[[], None] = lambda: None
        self.on_fork: Callable[[int], None] = lambda pid: None
        self.released = False
        self.api: Any = None

    def is_dead_worker_error(self, error: Exception) -> bool:
        """Return whether `error` means that the worker died just as the client reused it.

        The client then fails an assertion, or writes to a closed pipe.
        """
        closed = isinstance(error, OSError) and (
            error.errno in (errno.EPIPE, errno.EBADF) or "is closed" in str(error)
        )
        return self.token is not None and (closed or isinstance(error, AssertionError))

    def release(self) -> None:
        """Give the GPU back, if the client has failed without doing so."""
        release = private_name("spaces.zero.client", "release", "releasing a GPU that the client forgot")
        if self.token is not None and not self.released and release is not None:
            with contextlib.suppress(Exception):  # The platform takes the GPU back when the reservation ends.
                release(self.token, fail=True, allow_404=True)


_request: ContextVar[Request | None] = ContextVar("gpu_dash_request", default=None)


def follow_request(is_wanted: Callable[[], bool]) -> Request:
    """Track the next ZeroGPU request that is made in the current `contextvars` context.

    The request leaves ZeroGPU's queue once `is_wanted()` is false.
    """
    with _hooking:
        _hook_scheduling()
        _hook_api()
        _hook_worker()
    request = Request(is_wanted)
    _request.set(request)
    return request


class _Connection:
    """Wraps the Gradio event whose `alive` the client polls while it waits in ZeroGPU's queue.

    Here `alive` also turns false when our call is stopped, so the client leaves the queue.
    """

    def __init__(self, request: Request, event: Any) -> None:
        self._request, self._event = request, event

    @property
    def alive(self) -> bool:
        return self._request.is_wanted() and getattr(self._event, "alive", True)

    def __getattr__(self, name: str) -> Any:
        return None if self._event is None else getattr(self._event, name)


_hooking = threading.Lock()
_idle_apis: list[Any] = []


def _replace_in_client(**hooks: Callable[..., Any]) -> None:
    """Replace functions of the client.

    For a request that gpu_dash does not track, each hook must call the original with unchanged arguments.
    """
    vars(sys.modules["spaces.zero.client"]).update(hooks)


@functools.cache
def _hook_scheduling() -> None:
    get_event = private_name("spaces.zero.client", "get_event", "leaving ZeroGPU's queue on Stop")
    schedule = private_name("spaces.zero.client", "schedule", "knowing when a reservation begins")
    release = private_name("spaces.zero.client", "release", "releasing a GPU that the client forgot")

    def get_connection(*args: Any, **kwargs: Any) -> Any:
        request, event = _request.get(), get_event(*args, **kwargs)
        return event if request is None else _Connection(request, event)

    def schedule_and_note(*args: Any, **kwargs: Any) -> Any:
        grant = schedule(*args, **kwargs)
        if (request := _request.get()) is not None:
            request.token = getattr(grant, "allowToken", None)
            request.on_grant()
        return grant

    def release_and_note(*args: Any, **kwargs: Any) -> Any:
        if (request := _request.get()) is None:
            return release(*args, **kwargs)
        request.released = True
        result = release(*args, **kwargs)
        if request.api is not None:
            _idle_apis.append(request.api)
            request.api = None
        return result

    if get_event is not None:
        _replace_in_client(get_event=get_connection)
    if schedule is not None:
        _replace_in_client(schedule=schedule_and_note)
    if release is not None:
        _replace_in_client(release=release_and_note)


@functools.cache
def _hook_api() -> None:
    """Make `spaces` reuse its HTTP clients. Creating one takes longer than all the decorator's other work.

    Each request still opens a new connection.
    """
    make_api = private_name("spaces.zero.client", "api_client", "reuse of HTTP clients")
    if make_api is None:
        return
    web_process = os.getpid()

    def reuse_api(*args: Any, **kwargs: Any) -> Any:
        if (request := _request.get()) is not None and not args and not kwargs:
            with optional("reuse of HTTP clients"):
                if os.getpid() != web_process:
                    request.api = workers_api
                elif request.api is None:
                    try:
                        request.api = _idle_apis.pop()
                    except IndexError:
                        request.api = make_api()
                request.api.client.headers["Connection"] = "close"
                request.api.client.cookies.clear()
                return request.api
            request.api = None
        return make_api(*args, **kwargs)

    with optional("reuse of HTTP clients"):
        # Create the workers' HTTP client now. Creating it in a worker could hang on an OpenSSL lock that was
        # held at the fork.
        workers_api = make_api()
        _replace_in_client(api_client=reuse_api)


def exempt_from_auto_wrap(function: Callable[..., Any]) -> None:
    """Keep Gradio from wrapping `function` in `spaces.GPU` again when SPACES_GRADIO_AUTO_WRAP is set."""
    if environment.is_zerogpu() and private_name("spaces.gradio", "gradio_auto_wrap_enabled", "auto-wrap"):
        _warn_about_auto_wrap()
        cache = private_name("spaces.zero.decorator", "decorated_cache", "exemption from auto-wrap")
        if cache is not None:
            with optional("exemption from auto-wrap"):
                cache[function] = function


@functools.cache
def _warn_about_auto_wrap() -> None:
    logging.getLogger("gpu_dash").warning(
        "SPACES_GRADIO_AUTO_WRAP gives every plain handler a GPU. Decorated functions that such a handler "
        "calls run inside its worker, with no limits and no record. Remove the variable to change that."
    )


def default_size() -> str | None:
    default = private_name("spaces.zero", "default_gpu_size", "the default size in records")
    if default is not None:
        with optional("the default size in records"):
            size = default() or "large"
            return size if isinstance(size, str) else None
    return None


def requested_seconds(duration_s: int | None, size: str | None) -> int | None:
    """Return the seconds that the client really requests, after it applies its default and scale factor."""
    with contextlib.suppress(Exception):  # `get_duration_seconds` is new in spaces 0.51.
        scale = sys.modules["spaces.zero.client"].get_duration_seconds
        return round(float(scale(None if duration_s is None else timedelta(seconds=duration_s), size)))
    return _requested_by_config(duration_s, size)


def _requested_by_config(duration_s: int | None, size: str | None) -> int | None:
    """Compute the requested seconds from the client's config, as `schedule` does in spaces 0.50."""
    feature = "the length of reservations"
    config = private_name("spaces.zero.config", "get_config", feature)
    if duration_s is None:
        duration_s = private_name("spaces.zero.client", "DEFAULT_SCHEDULE_DURATION", feature)
    if config is not None and duration_s is not None:
        with optional(feature):
            factor = 1 if (size or default_size()) == "xlarge" else config()["duration_factor"]
            return round(timedelta(seconds=duration_s).seconds * float(factor))
    return None


def duration_scale(size: str | None) -> float | None:
    """Return the factor by which the client multiplies a `duration`, if it is known."""
    seconds = requested_seconds(10_000, size)
    return seconds / 10_000 if seconds else None


def gpu_model() -> str:
    """Return the model name of ZeroGPU's current GPU, or "" if it is unknown."""
    config = private_name("spaces.zero.config", "get_config", "relearning durations on a new GPU model")
    if config is not None:
        with optional("relearning durations on a new GPU model"):
            return str(config().get("model"))
    return ""


_REFUSALS: tuple[tuple[str, Outcome], ...] = (
    # The first match wins, so order matters: without a visitor token, a queue timeout also has the title
    # "ZeroGPU quota exceeded".
    ("No GPU was available", "no_gpu"),
    ("ZeroGPU quota exceeded", "quota_exceeded"),
    ("ZeroGPU pending credits exceeded", "quota_exceeded"),
    ("ZeroGPU illegal duration", "illegal_duration"),
    ("GPU task aborted", "worker_died"),
    ("Connection closed by visitor", "cancelled"),
)


WORKER_ERROR_TITLE = "ZeroGPU worker error"
_TOAST_OPTIONS = ("duration", "visible", "title")


def outcome_of(error: Exception, reached_worker: bool) -> Outcome:
    """Return the outcome for an error that the client raised. Its refusals differ only in their text.

    Until the call has `reached_worker`, none of the app's code has run, so an unknown error is blamed on
    ZeroGPU.
    """
    text = f"{getattr(error, 'title', '')} {getattr(error, 'message', error)}"
    if (refusal := next((outcome for mark, outcome in _REFUSALS if mark in text), None)) is not None:
        return refusal
    if reached_worker or isinstance(error, pickle.PicklingError):
        return "error"
    return "out_of_memory" if is_from_worker(error) and "OutOfMemoryError" in text else "platform_error"


def is_from_worker(error: Exception) -> bool:
    """Return whether the client raised `error` to report an exception in its worker."""
    return getattr(error, "title", None) == WORKER_ERROR_TITLE


def make_quiet_error(output: list[Any] | None = None) -> Exception:
    """Return an error that makes the client drop the worker, with no traceback in the log.

    Pass `output` if the call itself succeeded. The output travels to the parent as an attribute of the error,
    because the client keeps the attributes of a `gr.Error`.
    """
    import gradio

    error: Exception = gradio.Error("The worker was retired.", print_exception=False)
    vars(error)["gpu_dash_output"] = output
    return error


def output_of(error: Exception) -> list[Any] | None:
    """Return the output that `make_quiet_error` was given, if this is such an error."""
    return vars(error).get("gpu_dash_output")


def make_sendable(error: BaseException) -> Exception:
    """Return `error`, or a substitute for it that `spaces` can deliver from a worker.

    The client cannot deliver an error that is not an `Exception`, or that it cannot format, change or
    unpickle. It then hangs with the GPU held, or ends a stream as a success.
    """
    import gradio

    with contextlib.suppress(BaseException):  # The error's own methods can raise anything.
        traceback.format_exception(error)
        if isinstance(error, gradio.Error):
            copy = pickle.loads(pickle.dumps(error))
            error.print_exception = copy.print_exception = error.print_exception
            if not isinstance(copy, gradio.Error):
                raise TypeError
        if isinstance(error, Exception):
            return error
    # The client sends only the class name.
    substitute: Exception = type(type(error).__name__, (Exception,), {})()
    if isinstance(error, gradio.Error):
        with contextlib.suppress(BaseException):
            shown = {name: getattr(error, name) for name in _TOAST_OPTIONS if hasattr(error, name)}
            substitute = pickle.loads(
                pickle.dumps(gradio.Error(str(getattr(error, "message", error)), **shown))
            )
    return substitute.with_traceback(error.__traceback__)


@functools.cache
def _hook_worker() -> None:
    """Make the client fork one worker at a time, and tell each request the pid of its new worker.

    From Python 3.12, `filelock` fails a fork that overlaps another fork, which can happen with two cold
    starts.
    """
    feature = "forking one worker at a time, and the time limit on a worker's start"
    worker = private_name("spaces.zero.wrappers", "Worker", feature)
    if worker is None:
        return
    start, forking = worker.__init__, threading.RLock()

    def start_with_lock(self: Any, *args: Any, **kwargs: Any) -> None:
        with forking:
            start(self, *args, **kwargs)
        if (request := _request.get()) is not None:
            with optional("the time limit on a worker's start"):
                request.on_fork(int(self.process.pid))

    with optional(feature):
        worker.__init__ = start_with_lock
