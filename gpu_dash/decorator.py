"""`zerogpu_decorator`, the one line that replaces `@spaces.GPU`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Generator
from contextlib import aclosing, closing
from typing import Any, Literal, TypeVar, overload

from .compat import spaces_internals
from .config.options import Duration, Options, Seconds
from .core import clock
from .core.context import GPUContext, enclosing_context, entered
from .core.records import Priority
from .core.signature import UserFunction
from .errors import SettingsError
from .manager import GPUResourceManager, get_gpu_manager
from .runtime.decorated_function import DecoratedFunction

R = TypeVar("R")


@overload
def zerogpu_decorator(
    function: Callable[..., R],
    /,
    *,
    priority: Priority = "normal",
    time_limit: Seconds | None = None,
    memory_mb: float | None = None,
    duration: Duration | None = None,
    size: Literal["large", "xlarge"] | None = None,
    device: int | Literal["auto"] | None = None,
    check: Callable[..., object] | None = None,
    fallback: Callable[..., Any] | None = None,
    isolate: bool = False,
    name: str | None = None,
    manager: GPUResourceManager | None = None,
    enable_queue: bool | None = None,
) -> Callable[..., R]: ...
@overload
def zerogpu_decorator(
    *,
    priority: Priority = "normal",
    time_limit: Seconds | None = None,
    memory_mb: float | None = None,
    duration: Duration | None = None,
    size: Literal["large", "xlarge"] | None = None,
    device: int | Literal["auto"] | None = None,
    check: Callable[..., object] | None = None,
    fallback: Callable[..., Any] | None = None,
    isolate: bool = False,
    name: str | None = None,
    manager: GPUResourceManager | None = None,
    enable_queue: bool | None = None,
) -> Callable[[Callable[..., R]], Callable[..., R]]: ...
def zerogpu_decorator(
    function: Callable[..., Any] | None = None,
    /,
    *,
    priority: Priority = "normal",
    time_limit: Seconds | None = None,
    memory_mb: float | None = None,
    duration: Duration | None = None,
    size: Literal["large", "xlarge"] | None = None,
    device: int | Literal["auto"] | None = None,
    check: Callable[..., object] | None = None,
    fallback: Callable[..., Any] | None = None,
    isolate: bool = False,
    name: str | None = None,
    manager: GPUResourceManager | None = None,
    enable_queue: bool | None = None,
) -> Callable[..., Any]:
    """Run a function or generator, plain or async, on a GPU under limits, and record every call.

        @zerogpu_decorator(time_limit=30, memory_mb=4096)
        def generate(prompt, gpu_context): ...

    A `gpu_context` parameter is optional. It receives the call's GPUContext, and callers never see it.

    Args:
        priority: Order among waiting calls, and which default limits apply.
        time_limit: Seconds that the function may run, without waiting and cold start. `math.inf` for none.
        memory_mb: Working memory on top of what was loaded before the call: VRAM on a GPU, RAM on a CPU.
        duration: The ZeroGPU reservation, or a callable that works it out from the same arguments, or "auto"
            to learn it from the calls so far.
        size: The ZeroGPU size, as for `spaces.GPU`.
        device: On dedicated GPUs, the index of one, or "auto" for the one with most room. It is for a
            function that uses `gpu_context.device`, since weights are not moved.
        check: Is given the same arguments before any GPU is asked for, and raises to reject them.
        fallback: Is given the same arguments, on the CPU, when no GPU can be had. It needs its own weights.
        isolate: Off ZeroGPU, run in a forked worker that can be killed, and not on a thread.
        name: The label in the stats, in place of the function's qualified name.
        manager: The manager to use, in place of the shared one.
        enable_queue: Ignored, as `spaces.GPU` ignores it.
    """
    options = Options.checked(
        priority=priority,
        time_limit=time_limit,
        memory_mb=memory_mb,
        duration=duration,
        size=size,
        device=device,
        check=check,
        fallback=fallback,
        isolate=isolate,
        name=name,
    )
    if manager is not None and not isinstance(manager, GPUResourceManager):
        raise SettingsError(f"manager must be a GPUResourceManager, not {manager!r}.")

    def decorate(target: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(target):
            raise TypeError(
                f"zerogpu_decorator takes a function, and its options by keyword, but it was given "
                f"{target!r}. Say which you mean: duration=…, time_limit=…, memory_mb=… or size=…."
            )
        wrapper = wrap(
            DecoratedFunction(UserFunction(target), options, (manager or get_gpu_manager())._engine)
        )
        spaces_internals.exempt_from_auto_wrap(wrapper)
        return wrapper

    return decorate if function is None else decorate(function)


def wrap(decorated: DecoratedFunction) -> Callable[..., Any]:
    function = decorated.function
    shapes = (_plain, _stream) if not function.is_async else (_awaited, _async_stream)
    wrapper = shapes[function.streams](decorated)
    function.disguise(wrapper)
    return wrapper


def _plain(decorated: DecoratedFunction) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (context := decorated.inline_context(args, kwargs)) is not None:
            with _noticing_failure(context), entered(context):
                return decorated.function.bind(args, kwargs, context)()
        call = decorated.open()
        try:
            decorated.submit(call, args, kwargs)
            call.receive()
            return call.take_result()
        finally:
            call.cancel("its caller was interrupted")

    return wrapper


def _stream(decorated: DecoratedFunction) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, None, Any]:
        if (context := decorated.inline_context(args, kwargs)) is not None:
            with (
                closing(decorated.function.bind(args, kwargs, context)()) as items,
                _noticing_failure(context),
            ):
                while True:
                    with entered(context):
                        try:
                            value = next(items)
                        except StopIteration as end:
                            return end.value
                    yield value
        call = decorated.open()
        try:
            decorated.submit(call, args, kwargs)
            while (item := call.receive()) is not None:
                yield item.value
                call.resume.put(None)
            return call.take_result()
        finally:
            call.cancel("its stream was closed")

    return wrapper


def _awaited(decorated: DecoratedFunction) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (context := decorated.inline_context(args, kwargs)) is not None:
            with _noticing_failure(context), entered(context):
                return await decorated.function.bind(args, kwargs, context)()
        call = decorated.open()
        try:
            decorated.submit(call, args, kwargs)
            await call.await_item()
            return call.take_result(wait_for_release=False)
        finally:
            call.cancel("its caller was cancelled")

    return wrapper


def _async_stream(decorated: DecoratedFunction) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if (context := decorated.inline_context(args, kwargs)) is not None:
            async with aclosing(decorated.function.bind(args, kwargs, context)()) as items:
                with _noticing_failure(context):
                    while True:
                        with entered(context):
                            try:
                                value = await anext(items)
                            except StopAsyncIteration:
                                return
                        yield value
        call = decorated.open()
        try:
            decorated.submit(call, args, kwargs)
            while (item := await call.await_item()) is not None:
                yield item.value
                call.resume.put(None)
            call.take_result(wait_for_release=False)
        finally:
            call.cancel("its stream was closed")

    return wrapper


class _noticing_failure:
    """Let an inline call's helper threads see it raise or close, unless the context is an outer call's."""

    def __init__(self, context: GPUContext) -> None:
        self._status = context._status if context is not enclosing_context() else None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None and self._status is not None:
            self._status.cancelled_at = clock.now()
