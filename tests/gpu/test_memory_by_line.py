"""Which lines hold a call's VRAM, and why it ran out, on torch's real allocator."""

import contextlib
import threading
import time

import pytest
from support.cuda import stand_in
from support.processes import python
from support.waiting import eventually
from support.work import MB

from gpu_dash import MemoryLimitExceeded, get_gpu_manager, zerogpu_decorator
from gpu_dash.compat import output_streams
from gpu_dash.insights import advice
from gpu_dash.insights.explain.call import explain
from gpu_dash.profiling import vram as vram_profiler

pytestmark = pytest.mark.gpu

raises_cleanly = pytest.mark.skipif(
    stand_in.is_mig(), reason="on this MIG slice torch reports no failed allocation"
)


@pytest.fixture(autouse=True)
def time_for_snapshots(monkeypatch):
    """Earlier tests, or a slow machine, must not use up the time that snapshots may take."""
    monkeypatch.setattr(vram_profiler, "_TIME_SHARE", 1e6)
    monkeypatch.setattr(vram_profiler, "_paid_until", 0)


@pytest.fixture
def empty(torch):
    """Give a function that allocates so many MB, and that is a library's, as torch's own functions are."""

    def empty(megabytes):
        return torch.empty(int(megabytes * MB), dtype=torch.uint8, device="cuda")

    empty.__code__ = empty.__code__.replace(co_filename="/site-packages/layers.py")
    return empty


@pytest.fixture
def small_gpu(torch):
    """Leave the process 2,000 MB."""
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2000 * MB) / total)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def latest():
    engine = get_gpu_manager()._engine
    store = engine.history.store()
    return explain(store, store.calls_by_id([get_gpu_manager().recent_calls(1)[0].id])[0], ())


def mb_by_source(found):
    return {holder.frame.source: round(holder.mb) for holder in found.profile.vram.holders if holder.mb >= 1}


def stay():
    """Go on running Python code until the call is stopped."""
    for _ in range(10_000):
        time.sleep(0.002)


def test_a_refusal_names_the_lines_that_hold_the_memory_exactly(empty):
    weights = empty(300)

    @zerogpu_decorator(memory_mb=1000)
    def work():
        latents = empty(200)
        frames = [empty(100) for _ in range(6)]
        empty(50)
        decoded = empty(500)
        stay()
        return latents, frames, decoded

    with pytest.raises(MemoryLimitExceeded):
        work()
    found = latest()

    expected = {"frames = [empty(100) for _ in range(6)]": 600, "latents = empty(200)": 200}
    assert mb_by_source(found) == expected | ({"decoded = empty(500)": 500} if stand_in.is_mig() else {})
    assert found.call.cause == "oversized_input" and found.vram_note.startswith("Exact")
    assert found.profile.vram.requested_mb == (None if stand_in.is_mig() else 500)
    del weights


@raises_cleanly
def test_the_holders_are_those_at_the_failure_even_if_the_function_frees_them_first(torch, empty):
    @zerogpu_decorator(memory_mb=1000)
    def work():
        held = [empty(900)]
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            empty(900)
        held.clear()
        raise ValueError("too large")

    with pytest.raises(MemoryLimitExceeded):
        work()
    assert mb_by_source(latest()) == {"held = [empty(900)]": 900}


def test_a_call_that_succeeds_has_its_holders_near_the_peak_and_its_curve(empty):
    def wait_until_seen(megabytes):
        profiler = output_streams.listener.get()
        eventually(lambda: profiler._vram._seen_mb >= megabytes)
        eventually(lambda: profiler._profile.curve and profiler._profile.curve[-1][1] >= megabytes)

    @zerogpu_decorator
    def work():
        small = empty(100)
        wait_until_seen(100)
        helper = threading.Thread(target=lambda: kept.append(empty(700)))
        helper.start()
        helper.join()
        wait_until_seen(800)
        kept.clear()
        del small

    kept = []
    work()
    found = latest()

    assert mb_by_source(found) == {
        "helper = threading.Thread(target=lambda: kept.append(empty(700)))": 700,
        "small = empty(100)": 100,
    }
    assert found.vram_note.startswith("Sampled") and found.call.cause is None
    levels = [round(mb) for _, mb in found.profile.curve]
    assert 100 in levels and max(levels) == 800


def test_overlapping_calls_have_only_their_own_lines(empty):
    holding, done = threading.Event(), threading.Event()

    @zerogpu_decorator
    def neighbour():
        held = empty(900)
        holding.set()
        done.wait(60)
        del held

    @zerogpu_decorator(memory_mb=300)
    def work():
        own = empty(600)
        stay()
        return own

    (thread := threading.Thread(target=neighbour)).start()
    try:
        assert holding.wait(60)
        with pytest.raises(MemoryLimitExceeded):
            work()
        assert mb_by_source(latest()) == {"own = empty(600)": 600}
    finally:
        done.set()
        thread.join()


@raises_cleanly
def test_an_oversized_input_a_leak_fragmentation_and_a_full_gpu_are_told_apart(torch, empty, small_gpu):
    kept, cures = [], set()

    def cause_of(function):
        with pytest.raises(torch.cuda.OutOfMemoryError):
            for _ in range(100):
                zerogpu_decorator(function)()
        found = latest()
        kept.clear()
        torch.cuda.empty_cache()
        cures.add(found.cure)
        return found.call.cause, found

    def leak():
        kept.append(empty(300))

    def fragment():
        empty(1600)  # The cache now has one large segment, which the small tensors below pin.
        pieces = [empty(100) for _ in range(16)]
        del pieces[::2]
        empty(600)

    assert cause_of(lambda: len(empty(2500)))[0] == "oversized_input"
    cause, found = cause_of(leak)
    (holder,) = found.profile.vram.holders
    assert cause == "memory_leak" and found.cure.endswith("6 calls have left: kept.append(empty(300))")
    assert (holder.frame.source, holder.earlier_mb, holder.earlier_calls) == (
        "kept.append(empty(300))",
        1800,
        6,
    )
    assert cause_of(fragment)[0] == "fragmentation"
    kept.append(empty(1950))
    assert cause_of(lambda: len(empty(100)))[0] == "gpu_full"
    assert len(cures) == 4


def test_the_leak_advice_names_the_line(empty):
    kept = []

    @zerogpu_decorator
    def work():
        scratch = empty(50)
        kept.append(empty(4))
        del scratch

    for _ in range(35):
        work()
    engine = get_gpu_manager()._engine
    (leak,) = (
        item for item in advice.report(engine.history.store(), engine.app()).advice if item.kind == "leak"
    )
    assert f"test_memory_by_line.py:{work.__wrapped__.__code__.co_firstlineno + 3} allocated" in leak.evidence
    assert leak.evidence.endswith("kept.append(empty(4))")


@pytest.mark.parametrize("starts", ["before the call", "inside the call"])
def test_the_apps_own_memory_recording_is_left_alone(torch, empty, starts):
    def record():
        torch.cuda.memory._record_memory_history(stacks="python")

    def allocations():
        events = torch.cuda.memory._snapshot()["device_traces"][0]
        return [
            event["size"] // MB for event in events if event["action"] == "alloc" and event["size"] < 99 * MB
        ]

    @zerogpu_decorator
    def work():
        if starts == "inside the call":
            record()
        empty(12)

    try:
        if starts == "before the call":
            record()
        work()
        empty(14)
        zerogpu_decorator(lambda: len(empty(16)))()
        assert allocations() == [12, 14, 16]
    finally:
        torch.cuda.memory._record_memory_history(None)


def test_stacks_are_recorded_only_during_a_profiled_call(torch):
    is_recording = zerogpu_decorator(torch._C._cuda_isHistoryEnabled)
    assert is_recording() and not torch._C._cuda_isHistoryEnabled()
    get_gpu_manager().update_settings(profile=False)
    assert not is_recording()


@raises_cleanly
@pytest.mark.parametrize("isolate", [False, True])
def test_a_call_that_starts_cuda_itself_has_its_lines(isolate):
    python(
        f"""
        import contextlib, torch
        from gpu_dash import get_gpu_manager, zerogpu_decorator
        from gpu_dash.insights.explain.call import explain

        @zerogpu_decorator(isolate={isolate})
        def work():
            first = torch.empty(200 * 2**20, dtype=torch.uint8, device="cuda")
            torch.empty(2**40, dtype=torch.uint8, device="cuda")

        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            work()
        store = get_gpu_manager()._engine.history.store()
        found = explain(store, store.latest_calls(1)[0], ())
        assert [(h.frame.source[:5], h.mb) for h in found.profile.vram.holders] == [("first", 200)], found
        assert found.call.cause == "oversized_input"
        """
    )


@raises_cleanly
@pytest.mark.parametrize(
    ("then", "cause"),
    [("raises", "oversized_input"), ("marks", "oversized_input"), ("runs out of RAM", None)],
)
def test_a_caught_shortage_explains_only_the_failure_that_it_led_to(torch, empty, small_gpu, then, cause):
    @zerogpu_decorator
    def work(gpu_context):
        held = empty(900)
        try:
            empty(1900)
        except torch.cuda.OutOfMemoryError as error:
            if then == "raises":
                raise ValueError("Try a smaller image.") from error
        del held
        if then != "marks":
            raise MemoryError
        gpu_context.mark_failed("too large")

    with contextlib.suppress(ValueError, MemoryError):
        work()
    found = latest()
    assert found.call.cause == cause
    assert cause is None or mb_by_source(found) == {"held = empty(900)": 900}
