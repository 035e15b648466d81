"""Where an interrupt may land, and what it must not leave behind."""

import ast
import asyncio
import contextlib
import importlib
import inspect
import io
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.waiting import eventually, everything_comes_back, states
from support.work import spin

from gpu_dash import GPUResourceManager, Settings, TimeLimitExceeded, zerogpu_decorator
from gpu_dash.limits import safe_points


@pytest.fixture
def long_hold(monkeypatch):
    """However slow the machine, an interrupt waits for clean-up code to finish."""
    monkeypatch.setattr(safe_points, "CLEANUP_DELAY_S", 60)


@pytest.fixture
def ready(clock):
    """Give a function that makes the time limit pass. Until it is called, no time passes at all."""
    clock.stop()

    def pass_the_limit():
        clock.resume()
        clock.jump(0.051)

    return pass_the_limit


def work_past_the_stop(context, ready):
    ready()
    while not context.cancelled:
        pass
    until = time.monotonic() + 0.05
    while time.monotonic() < until:
        pass


def stop(function, manager):
    with pytest.raises(TimeLimitExceeded):
        zerogpu_decorator(function, time_limit=0.05)()
    everything_comes_back(manager)


def in_enter(context, ready, done):
    class Manager:
        def __enter__(self):
            work_past_the_stop(context, ready)

        def __exit__(self, *_):
            done()

    with Manager():
        spin()


def in_exit(context, ready, done):
    @contextlib.contextmanager
    def manager():
        yield
        work_past_the_stop(context, ready)
        done()

    with manager():
        pass


def in_finally(context, ready, done):
    try:
        pass
    finally:
        if context:
            work_past_the_stop(context, ready)
        done()


def in_finally_after_an_error(context, ready, done):
    with contextlib.suppress(KeyError):
        try:
            raise KeyError
        finally:
            with contextlib.nullcontext():
                work_past_the_stop(context, ready)
            done()


def in_finally_after_the_interrupt(context, ready, done):
    try:
        ready()
        spin()
    finally:
        time.sleep(0.6)  # The interrupt is sent again meanwhile.
        done()


def between_acquire_and_release(context, ready, done):
    lock = threading.Lock()
    lock.acquire()
    work_past_the_stop(context, ready)
    done()
    lock.release()


def in_c_code_just_before_exit(context, ready, done):
    class Slow:
        __getitem__ = staticmethod(time.sleep)  # An operator in C, like a product of tensors.

    class Manager(contextlib.nullcontext):
        def __exit__(self, *_):
            done()

    with Manager():
        ready()
        Slow()[0.6]


def before_an_inner_try(context, ready, done):
    try:
        ready()
        while True:
            time.sleep(0.2)
            try:  # noqa: SIM105
                int("1")
            except ValueError:
                pass
    finally:
        done()


@pytest.mark.parametrize(
    "place",
    [
        in_enter,
        in_exit,
        in_finally,
        in_finally_after_an_error,
        in_finally_after_the_interrupt,
        between_acquire_and_release,
        in_c_code_just_before_exit,
        before_an_inner_try,
    ],
)
def test_clean_up_code_runs_to_its_end_and_the_call_then_stops(manager, long_hold, ready, place):
    finished = []

    def work(gpu_context):
        place(gpu_context, ready, lambda: finished.append(True))
        spin()

    stop(work, manager)
    assert finished == [True]


def endless_finally():
    try:
        pass
    finally:
        spin()


def endless_except():
    try:
        raise KeyError
    except KeyError:
        spin()


def loop_of_with_lines():
    while True:
        with contextlib.nullcontext(): time.sleep(0.001)  # fmt: skip  # noqa: E701


def loop_on_one_line():
    while True: pass  # fmt: skip  # noqa: E701


def comprehension():
    return [None for _ in iter(int, 1) if False]


@pytest.mark.parametrize("work", [endless_finally, loop_of_with_lines])
def test_clean_up_code_cannot_delay_an_interrupt_for_ever(manager, work):
    stop(work, manager)


def test_clean_up_code_delays_an_interrupt_by_four_tenths_of_a_second(manager, clock, monkeypatch):
    looked_at, applies = set(), safe_points.CleanupDelay.applies

    def note_the_time(hold, frames, now):
        is_held = applies(hold, frames, now)
        looked_at.add(now)
        return is_held

    def work():
        try:
            pass
        finally:
            ready.set()
            spin()

    monkeypatch.setattr(safe_points.CleanupDelay, "applies", note_the_time)
    ready = threading.Event()
    clock.stop()
    with ThreadPoolExecutor(1) as caller:
        caller.submit(zerogpu_decorator(work, time_limit=30))
        assert ready.wait(20)
        for seconds in (30.001, 0.09, 0.09, 0.09, 0.09):
            clock.advance(seconds)
            eventually(lambda: clock.now() in looked_at)
        assert states(manager) == ["overdue"]
        clock.advance(0.05)

    everything_comes_back(manager)


@pytest.mark.parametrize("work", [spin, endless_except, loop_on_one_line, comprehension])
def test_other_code_does_not_delay_an_interrupt(manager, long_hold, work):
    stop(work, manager)


def test_an_import_is_finished_first(manager, ready, monkeypatch):
    monkeypatch.setitem(sys.modules, "limit", SimpleNamespace(ready=ready))
    Path("slow_to_import.py").write_text(
        "import limit, time\nlimit.ready()\nfor _ in range(70):\n    time.sleep(0.01)\nwhole = 1\n"
    )
    monkeypatch.syspath_prepend(".")
    stop(lambda: (__import__("slow_to_import"), spin()), manager)
    assert sys.modules.pop("slow_to_import").whole


def test_an_awaited_clean_up_is_not_cancelled(manager, long_hold, ready):
    finished = []

    @zerogpu_decorator(time_limit=0.05)
    async def work():
        try:
            ready()
            await asyncio.sleep(30)
        finally:
            await asyncio.sleep(0.6)
            finished.append(True)

    async def main():
        with pytest.raises(TimeLimitExceeded):
            await work()
        await asyncio.to_thread(everything_comes_back, manager)

    asyncio.run(main())
    assert finished


def test_an_interrupted_thread_serves_no_other_call(manager, ready):
    threads = []

    def work():
        threads.append(threading.current_thread())
        ready()
        spin()

    stop(work, manager)
    eventually(lambda: not threads[0].is_alive(), timeout=5)


def test_tqdms_lock_is_freed_even_when_the_hold_runs_out(manager):
    tqdm = pytest.importorskip("tqdm").tqdm

    class Endless(io.StringIO):
        hangs = False

        def write(self, text):
            if self.hangs:
                self.hangs = False
                spin()

    def work():
        bar = tqdm(total=9, file=(file := Endless()))
        file.hangs = True
        bar.refresh()

    stop(work, manager)
    for lock in tqdm.get_lock().locks:
        assert lock.acquire(timeout=5)
        lock.release()


@pytest.mark.torch
@pytest.mark.parametrize("shape", ["block", "coroutine"])
def test_torchs_modes_are_put_back_on_a_thread_that_is_not_ours(shape):
    torch = pytest.importorskip("torch")
    manager = GPUResourceManager(False, settings=Settings(normal_time_limit_s=0.05))

    def work():
        torch.set_grad_enabled(False)
        torch.set_autocast_enabled("cpu", True)
        spin()

    async def awaited():
        work()

    with pytest.raises(TimeLimitExceeded):
        if shape == "block":
            with manager.acquire_resources():
                work()
        else:
            asyncio.run(zerogpu_decorator(awaited, manager=manager)())

    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_the_threads_own_trace_function_is_put_back():
    manager, earlier = GPUResourceManager(False, settings=Settings(normal_time_limit_s=0.05)), sys.gettrace()

    def trace(*_):
        return None

    sys.settrace(trace)
    try:
        with pytest.raises(TimeLimitExceeded), manager.acquire_resources():
            spin()
        assert sys.gettrace() is trace
    finally:
        sys.settrace(earlier)


def codes_in(code):
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from codes_in(constant)


@pytest.mark.parametrize(
    "module",
    [
        "subprocess",
        "asyncio.base_events",
        "shutil",
        "gpu_dash.runners.workers.async_bridge",
        "gpu_dash.decorator",
    ],
)
def test_the_clean_up_lines_read_from_bytecode_are_those_in_the_source(module):
    source = inspect.getsource(importlib.import_module(module))
    must_hold, may_hold, statements = set(), set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Try) and node.finalbody:
            must_hold.update(step.lineno for step in node.finalbody if isinstance(step, ast.Expr))
            may_hold.update(range(node.finalbody[0].lineno, node.end_lineno + 1))
        elif isinstance(node, ast.With | ast.AsyncWith):
            header = range(node.lineno, max(node.lineno + 1, node.body[0].lineno))
            may_hold.update(header)
            must_hold.update(header if len(header) == 1 else ())
        elif isinstance(node, ast.Expr | ast.Assign):
            statements.add(node.lineno)

    codes = codes_in(compile(source, module, "exec"))
    held = {line for code in codes for lines in safe_points._cleanup_lines(code) for line in lines}
    assert must_hold and must_hold <= held
    assert held & statements <= may_hold


def test_code_that_holds_an_interrupt_back_is_not_hooked_all_the_while(
    manager, long_hold, ready, monkeypatch
):
    looks, applies = [], safe_points.CleanupDelay.applies
    monkeypatch.setattr(safe_points.CleanupDelay, "applies", lambda *args: looks.append(1) or applies(*args))

    def work(gpu_context):
        try:
            ready()
            spin()
        finally:
            time.sleep(0.4)  # The interrupt is sent again meanwhile.
            for _ in range(10**6):
                pass

    stop(work, manager)
    assert 0 < len(looks) < 10**6 / 2
