"""Each call's own VRAM while calls overlap in one process, on torch's real allocator."""

import asyncio
import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import python
from support.waiting import eventually, everything_comes_back
from support.work import MB, vram

from gpu_dash import MemoryLimitExceeded, get_gpu_manager, zerogpu_decorator

pytestmark = pytest.mark.gpu


def wait(event):
    """Wait in short steps, as a function does that launches kernels."""
    eventually(event.is_set)


def record_of(name):
    return next(record for record in get_gpu_manager().recent_calls() if record.function == name)


def live_mb():
    return {call.spec.name: call.status.used_mb for call in get_gpu_manager()._engine.calls()}


@contextlib.contextmanager
def running(name, megabytes, torch, **options):
    """Have another call hold this much, for as long as the block lasts."""
    holds, done = threading.Event(), threading.Event()

    def hold():
        tensor = vram(torch, megabytes)
        holds.set()
        wait(done)
        return len(tensor) // MB

    with ThreadPoolExecutor(1) as caller:
        result = caller.submit(zerogpu_decorator(hold, name=name, **options))
        try:
            assert holds.wait(20)
            yield
        finally:
            done.set()
        assert result.result() == megabytes


@pytest.mark.parametrize("first", ["greedy", "modest"])
@pytest.mark.parametrize("greedy_waits_in", ["short steps", "one step"])
def test_the_call_over_its_cap_is_stopped_and_the_other_gets_its_memory(torch, first, greedy_waits_in):
    together, taken, done = threading.Barrier(2), threading.Event(), threading.Event()

    @zerogpu_decorator(memory_mb=2000, name="greedy")
    def greedy():
        together.wait()
        tensor = vram(torch, 3500)
        taken.set()
        wait(done) if greedy_waits_in == "short steps" else done.wait(30)
        return len(tensor)

    @zerogpu_decorator(memory_mb=2000, name="modest")
    def modest():
        together.wait()
        taken.wait()
        tensor = vram(torch, 1000)
        eventually(get_gpu_manager().recent_calls)
        done.set()
        return len(tensor) // MB

    with ThreadPoolExecutor(2) as callers:
        results = {}
        for name, function in sorted({"greedy": greedy, "modest": modest}.items(), reverse=first == "modest"):
            results[name] = callers.submit(function)
            eventually(lambda: together.n_waiting or taken.is_set())
        assert results["modest"].result() == 1000
        with pytest.raises(MemoryLimitExceeded, match="greedy went over its 2000 MB"):
            results["greedy"].result()

    everything_comes_back(get_gpu_manager())
    peaks = [(record_of(name).peak_memory_mb, record_of(name).memory_shared) for name in results]
    assert sorted(peaks) == [(pytest.approx(1000, abs=2), True), (pytest.approx(3500, abs=2), True)]
    assert not torch._C._cuda_isHistoryEnabled()


def test_each_call_has_its_own_live_figure_without_the_weights(torch):
    weights = vram(torch, 700)
    with running("first", 300, torch, memory_mb=400), running("second", 900, torch):
        with running("third", 50, torch, memory_mb=100):
            eventually(lambda: live_mb() == pytest.approx({"first": 300, "second": 900, "third": 50}, abs=2))
        eventually(lambda: live_mb() == pytest.approx({"first": 300, "second": 900}, abs=2))
    del weights


def test_the_tab_labels_a_figure_as_sampled_only_if_its_call_overlapped(torch):
    pytest.importorskip("gradio")
    from support.stats import draw, running_calls, words

    def live_rows():
        return running_calls(get_gpu_manager())

    with running("alone", 200, torch, memory_mb=400):
        eventually(lambda: "200 MB of 400 MB" in live_rows())
        assert "sampled" not in live_rows()
    with running("first", 300, torch, memory_mb=400), running("second", 900, torch):
        eventually(lambda: "300 MB of 400 MB sampled" in live_rows())
        eventually(lambda: "900 MB, no limit sampled" in live_rows())

    recent = words(draw(get_gpu_manager(), "page=calls")["page"])
    assert "300 MB sampled" in recent and "900 MB sampled" in recent and recent.endswith("200 MB")


def test_what_a_call_took_while_it_ran_alone_is_credited_when_it_is_freed(torch):
    holds, free, freed, done = (threading.Event() for _ in range(4))

    @zerogpu_decorator(memory_mb=1000, name="first")
    def first():
        tensors = [vram(torch, 800)]
        holds.set()
        wait(free)
        tensors[:] = []
        tensors.append(vram(torch, 600))
        freed.set()
        wait(done)

    with ThreadPoolExecutor(1) as caller:
        result = caller.submit(first)
        holds.wait(20)
        with running("second", 800, torch, memory_mb=1000):
            free.set()
            freed.wait(20)
            eventually(lambda: live_mb() == pytest.approx({"first": 600, "second": 800}, abs=2))
            done.set()
            result.result()
    assert record_of("first").peak_memory_mb == pytest.approx(800, abs=2)


def test_what_one_call_leaves_behind_does_not_count_against_another(torch):
    kept = []
    with running("other", 100, torch, memory_mb=200):
        zerogpu_decorator(lambda: kept.append(vram(torch, 3000)), memory_mb=3000)()
        zerogpu_decorator(time.sleep, memory_mb=100, name="later")(0.2)
        assert live_mb() == pytest.approx({"other": 100}, abs=2)
    assert record_of("later").peak_memory_mb == 0


def test_a_function_that_tries_again_with_less_succeeds(torch):
    def work(megabytes):
        tensor, until = vram(torch, megabytes), time.monotonic() + (30 if megabytes > 1000 else 0.2)
        while time.monotonic() < until:
            time.sleep(0.002)
        return len(tensor) // MB

    @zerogpu_decorator(memory_mb=1000)
    def shrink():
        for megabytes in (3000, 1500, 750):
            with contextlib.suppress(torch.OutOfMemoryError):
                return work(megabytes)

    with running("other", 100, torch):
        assert shrink() == 750


def in_a_helper_thread(take):
    def work():
        helper = threading.Thread(target=take)
        helper.start()
        helper.join()
        time.sleep(0.3)

    zerogpu_decorator(work, memory_mb=500)()


def in_a_stream(take):
    def stream():
        yield take()
        yield time.sleep(0.3)

    list(zerogpu_decorator(stream, memory_mb=500)())


def in_a_coroutine(take):
    async def work():
        await asyncio.sleep(0)
        take()
        await asyncio.sleep(0.3)

    asyncio.run(zerogpu_decorator(work, memory_mb=500)())


def in_a_block(take):
    with get_gpu_manager().acquire_resources(memory_required=500):
        take()
        time.sleep(0.3)


@pytest.mark.parametrize("run", [in_a_helper_thread, in_a_stream, in_a_coroutine, in_a_block])
def test_memory_is_traced_to_a_call_of_any_shape(torch, run):
    if run is in_a_block and torch.cuda.device_count() > 1:
        pytest.skip("the block would go to the other card")
    kept = []
    with running("other", 1000, torch, memory_mb=1000):
        for _ in range(2):  # What the first has kept is not the second's.
            run(lambda: kept.append(vram(torch, 400)))
            assert get_gpu_manager().recent_calls()[0].peak_memory_mb == pytest.approx(400, abs=2)
        with pytest.raises(MemoryLimitExceeded):
            run(lambda: kept.append(vram(torch, 700)))


def test_a_block_is_charged_for_its_threads_and_not_for_the_rest_of_its_function(torch):
    if torch.cuda.device_count() > 1:
        pytest.skip("the block would go to the other card")
    kept, manager = [], get_gpu_manager()

    def handle(in_block):
        if in_block:
            with manager.acquire_resources(
                memory_required=500,
            ):
                kept.append(vram(torch, 100))
                helper = threading.Thread(target=lambda: kept.append(vram(torch, 200)))
                helper.start()
                helper.join()
                with ThreadPoolExecutor(1) as another_visitor:
                    another_visitor.submit(handle, False).result()
                time.sleep(0.2)
        else:
            kept.append(vram(torch, 3000))

    with running("other", 100, torch):
        handle(True)
    assert record_of("acquire_resources").peak_memory_mb == pytest.approx(300, abs=2)


def test_a_call_is_stopped_though_it_spends_its_time_in_convolutions(torch):
    layer, images = torch.nn.Conv2d(32, 32, 3), torch.ones(4, 32, 128, 128)

    @zerogpu_decorator(memory_mb=500, time_limit=20)
    @torch.no_grad()
    def convolve():
        held, rounds = vram(torch, 2000), 0
        while len(held) and (rounds := rounds + 1) < 200:
            layer(images)
        finished.append(True)

    finished = []
    with running("other", 100, torch), pytest.raises(MemoryLimitExceeded):
        convolve()
    assert not finished


def test_calls_within_their_caps_all_pass_however_they_fragment_the_cache(torch):
    @zerogpu_decorator(memory_mb=600)
    def churn(seed):
        chance, held = random.Random(seed), []
        for _ in range(60):
            megabytes = chance.choice([1, 3, 20, 90, 300, 500])
            while sum(map(len, held)) // MB + megabytes > 590:
                held.pop(chance.randrange(len(held)))
            held.append(vram(torch, megabytes))
            time.sleep(0.001)

    with running("other", 1, torch), ThreadPoolExecutor(2) as callers:
        list(callers.map(churn, range(12)))

    records = [record for record in get_gpu_manager().recent_calls() if record.function != "other"]
    assert len(records) == 12 and all(record.peak_memory_mb <= 610 for record in records)


def test_calls_on_two_cards_are_each_alone(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one card")
    with running("other", 900, torch, memory_mb=1000):
        on_second = zerogpu_decorator(lambda size: vram(torch, size, "cuda:1"), memory_mb=200, device=1)
        on_second(150)
        record = get_gpu_manager().recent_calls()[0]
        with pytest.raises(MemoryLimitExceeded):
            on_second(500)

    assert (record.device, record.peak_memory_mb, record.memory_shared) == ("cuda:1", 150, False)


def test_the_apps_own_recording_of_memory_goes_on(torch):
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=1000)
    try:
        with running("first", 300, torch), running("second", 100, torch):
            eventually(lambda: live_mb() == pytest.approx({"first": 300, "second": 100}, abs=2))
        assert torch._C._cuda_isHistoryEnabled()
        assert len(torch.cuda.memory._snapshot()["device_traces"][0]) > 2
    finally:
        torch.cuda.memory._record_memory_history(None)


def test_the_first_overlap_does_not_wait_for_torchs_compiler_to_be_imported():
    python("""
        import sys, threading, time, torch
        from concurrent.futures import ThreadPoolExecutor
        from support.work import vram
        from gpu_dash import get_gpu_manager, zerogpu_decorator

        together = threading.Barrier(2)

        @zerogpu_decorator(memory_mb=500)
        def hold(megabytes):
            together.wait()
            tensor = vram(torch, megabytes)
            together.wait()
            time.sleep(0.2)

        with ThreadPoolExecutor(2) as callers:
            list(callers.map(hold, [100, 300]))
        assert sorted(record.peak_memory_mb for record in get_gpu_manager().recent_calls()) == [100, 300]
        assert "torch._inductor" not in sys.modules and torch._inductor
    """)
