"""Defines `zerogpu_decorator`, the one line that replaces `@spaces.GPU`, and the wrappers that it returns.

There is one wrapper for each kind of function: plain, generator, coroutine and async generator. Gradio tells
the kinds apart by inspection, so each wrapper has to be a real function of its kind.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Generator
from contextlib import aclosing, closing
from typing import Any, Literal, TypeVar, overload

from .compat import spaces_internals
from .config.options import Duration, Options, Seconds
from .core import clock
from .core.context import GPUContext, enclosing_context, use_context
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
    in_verdict: bool = True,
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
    in_verdict: bool = True,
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
    in_verdict: bool = True,
    manager: GPUResourceManager | None = None,
    enable_queue: bool | None = None,
) -> Callable[..., Any]:
    """Run a function or generator, plain or async, on a GPU under limits, and record every call.

        @zerogpu_decorator(time_limit=30, memory_mb=4096)
        def generate(prompt, gpu_context): ...

    A `gpu_context` parameter is optional. It receives the call's GPUContext, and callers never see it.

    Args:
        priority: Sets the call's place in the queue, and its default limits.
        time_limit: Seconds that the function may run, not counting the queue or a cold start. `math.inf`
            means no limit.
        memory_mb: Working memory on top of what was loaded before the call: VRAM on a GPU, RAM on a CPU.
        duration: The ZeroGPU reservation in seconds, a callable that computes it from the same arguments,
            or "auto" to predict it from the run times of earlier calls.
        size: The size of the GPU on ZeroGPU, as for `spaces.GPU`.
        device: On dedicated GPUs, a GPU's index, or "auto" for the GPU with the most free memory. The
            function must use `gpu_context.device`, since gpu_dash does not move its weights there.
        check: Is called with the same arguments before a GPU is requested. It raises to reject them.
        fallback: Is called with the same arguments, on the CPU, when no GPU is available. It needs its own
            copy of the weights, which stays on the CPU.
        isolate: Off ZeroGPU, run in a forked worker that can be killed, instead of on a thread.
        name: The label in the Stats tab and the history, in place of the function's qualified name.
        in_verdict: With `False`, the function's calls do not count in the app's health: the verdict in the
            Stats tab, the health route and the alerts. They are still recorded.
        manager: The manager to use, in place of `get_gpu_manager()`.
        enable_queue: Ignored, as `spaces.GPU` ignores it.
    """
    options = Options.validated(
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
        in_verdict=in_verdict,
    )
    if manager is not None and not isinstance(manager, GPUResourceManager):
        raise SettingsError(f"manager must be a GPUResourceManager, not {manager!r}.")

    def decorate(target: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(target):
            raise TypeError(
                f"zerogpu_decorator takes a function, and its options by keyword, but it was given "
                f"{target!r}. Say which you mean: duration=…, time_limit=…, memory_mb=… or size=…."
            )
        wrapper = make_wrapper(
            DecoratedFunction(UserFunction(target), options, (manager or get_gpu_manager())._engine)
        )
        spaces_internals.exempt_from_auto_wrap(wrapper)
        return wrapper

    return decorate if function is None else decorate(function)


def make_wrapper(decorated: DecoratedFunction) -> Callable[..., Any]:
    function = decorated.function
    factories = (
        (_wrap_function, _wrap_generator)
        if not function.is_async
        else (_wrap_coroutine, _wrap_async_generator)
    )
    wrapper = factories[function.streams](decorated)
    function.copy_metadata_to(wrapper)
    decorated.register_wrapper(wrapper)
    return wrapper


def _wrap_function(decorated: DecoratedFunction) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (context := decorated.inline_context(args, kwargs)) is not None:
            with _cancel_on_error(context), use_context(context):
                return decorated.function.bind(args, kwargs, context)()
        call = decorated.open()
        try:
            decorated.submit(call, args, kwargs)
            call.receive()
            return call.take_result()
        finally:
            call.cancel("its caller was interrupted")

    return wrapper


def _wrap_generator(decorated: DecoratedFunction) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, None, Any]:
        if (context := decorated.inline_context(args, kwargs)) is not None:
            with (
                closing(decorated.function.bind(args, kwargs, context)()) as items,
                _cancel_on_error(context),
            ):
                while True:
                    with use_context(context):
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


def _wrap_coroutine(decorated: DecoratedFunction) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (context := decorated.inline_context(args, kwargs)) is not None:
            with _cancel_on_error(context), use_context(context):
                return await decorated.function.bind(args, kwargs, context)()
        call = decorated.open()
        try:
            decorated.submit(call, args, kwargs)
            await call.await_item()
            return call.take_result(wait_for_release=False)
        finally:
            call.cancel("its caller was cancelled")

    return wrapper


def _wrap_async_generator(decorated: DecoratedFunction) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if (context := decorated.inline_context(args, kwargs)) is not None:
            async with aclosing(decorated.function.bind(args, kwargs, context)()) as items:
                with _cancel_on_error(context):
                    while True:
                        with use_context(context):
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


class _cancel_on_error:
    """Sets `gpu_context.cancelled` when an inline call raises or is closed, so its helper threads can stop.

    An inline call runs directly on its caller's thread, with no queue or limits of its own. If it is nested
    in another call, it uses the outer call's context, which is not changed.
    """

    def __init__(self, context: GPUContext) -> None:
        self._status = context._status if context is not enclosing_context() else None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None and self._status is not None:
            self._status.cancelled_at = clock.now()
