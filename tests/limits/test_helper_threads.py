"""A real `generate` on a thread of its own, written as in any Space."""

import contextlib
import queue
import threading
from functools import partial
from pathlib import Path

import pytest
from support.clock import wait_for_watchdogs
from support.waiting import eventually, everything_comes_back, outcomes
from support.work import block_in_c, spin, unblock

from benchmarks import interrupts
from gpu_dash import TimeLimitExceeded, zerogpu_decorator
from gpu_dash.history.kinds import error_place

pytestmark = pytest.mark.torch

ENDLESS = {"max_new_tokens": 10**6, "min_new_tokens": 10**6}


@pytest.fixture(scope="module")
def model():
    pytest.importorskip("transformers")
    return interrupts.tiny_model("cpu")


def chat(model, start="target", threads=None, **options):
    streamer = interrupts.streamer()
    options = {"inputs": interrupts.prompt("cpu"), "streamer": streamer, **options}
    thread = {
        "target": partial(threading.Thread, target=model.generate, kwargs=options),
        "lambda": partial(threading.Thread, target=lambda: model.generate(**options)),
        "partial": partial(threading.Thread, target=partial(model.generate, **options)),
    }[start]()
    thread.start()
    if threads is not None:
        threads.append(thread)
    yield from streamer


@pytest.mark.parametrize("start", ["target", "lambda", "partial"])
@pytest.mark.parametrize("ending", ["time_limit", "cancelled", "error"])
def test_generate_ends_with_its_call(manager, model, clock, start, ending):
    threads = []

    @zerogpu_decorator(time_limit=60)
    def reply():
        for count, piece in enumerate(chat(model, start, threads, **ENDLESS)):
            if ending == "error" and count == 3:
                raise KeyError
            if ending == "time_limit" and count == 3:
                clock.jump(60)
            yield piece

    with contextlib.closing(reply()) as pieces, contextlib.suppress(TimeLimitExceeded, KeyError):
        next(pieces) if ending == "cancelled" else list(pieces)

    everything_comes_back(manager)
    threads[0].join(1)
    assert not threads[0].is_alive() and outcomes(manager) == [ending]


def test_a_call_that_only_joins_generate_ends_too(manager, model):
    @zerogpu_decorator(time_limit=0.3)
    def reply():
        thread = threading.Thread(target=model.generate, args=(interrupts.prompt("cpu"),), kwargs=ENDLESS)
        thread.start()
        thread.join()

    with pytest.raises(TimeLimitExceeded):
        reply()
    everything_comes_back(manager)
    assert manager.recent_calls()[0].run_s < 10


@pytest.mark.everywhere
@pytest.mark.parametrize("start", ["target", "lambda", "partial"])
def test_the_error_of_a_generate_that_raises_is_the_calls(manager, decorate, model, start):
    @decorate(time_limit=60)
    def reply():
        yield from chat(model, start, no_such_option=1)

    with pytest.raises(Exception, match=r"no_such_option|ValueError"):
        list(reply())

    (record,) = manager.recent_calls()
    assert (record.outcome, record.error_type) == ("error", "ValueError")
    assert "in generate" in record.traceback
    assert record.traceback.splitlines()[1] == "    thread.start()"
    assert error_place(record).startswith(f"{__file__}:")
    everything_comes_back(manager)


@pytest.mark.everywhere
def test_a_stop_keeps_the_worker_warm(manager, decorate, model):
    @decorate(time_limit=60)
    def reply():
        yield from chat(model, **ENDLESS)

    for _ in range(2):
        with contextlib.closing(reply()) as pieces:
            assert any(pieces)
        everything_comes_back(manager)

    assert outcomes(manager) == ["cancelled"] * 2 and not manager.recent_calls()[0].cold


def test_a_thread_that_does_other_work_runs_on(manager, clock):
    go_on = threading.Event()

    def upload():
        Path("uploading").touch()
        eventually(go_on.is_set)
        Path("uploaded").touch()

    with clock.skipping(0.1, once=Path("uploading").exists), pytest.raises(TimeLimitExceeded):
        zerogpu_decorator(lambda: (threading.Thread(target=upload).start(), spin()), time_limit=0.1)()
    everything_comes_back(manager)
    wait_for_watchdogs()
    go_on.set()
    eventually(Path("uploaded").exists)


def test_a_streamer_that_is_returned_can_be_read_after_the_call(manager, model):
    @zerogpu_decorator
    def start():
        streamer, length = interrupts.streamer(), {"max_new_tokens": 20, "min_new_tokens": 20}
        options = {"inputs": interrupts.prompt("cpu"), "streamer": streamer, **length}
        threading.Thread(target=model.generate, kwargs=options).start()
        return streamer

    assert len("".join(start()).split()) == 20


def test_a_thread_that_generates_for_every_call_outlives_the_call_that_started_it(manager, model):
    jobs, server = queue.SimpleQueue(), []

    def serve():
        for options in iter(jobs.get, None):
            model.generate(interrupts.prompt("cpu"), max_new_tokens=50, min_new_tokens=50, **options)

    @zerogpu_decorator(time_limit=20)
    def reply():
        if not server:
            server.append(threading.Thread(target=serve))
            server[0].start()
        jobs.put({"streamer": (streamer := interrupts.streamer())})
        yield from streamer

    try:
        with contextlib.closing(reply()) as pieces:
            assert any(pieces)
        assert len("".join(reply()).split()) == 50
    finally:
        jobs.put(None)
        server[0].join()


def test_a_call_that_tries_generate_again_succeeds(manager, model):
    @zerogpu_decorator
    def reply():
        return "".join(chat(model, no_such_option=1)) or "".join(chat(model, max_new_tokens=1))

    assert len(reply().split()) == 1


@pytest.mark.everywhere
def test_an_error_reaches_the_caller_while_generate_is_in_a_long_step(manager, decorate):
    def generate():
        block_in_c()

    @decorate(time_limit=60)
    def reply():
        threading.Thread(target=generate).start()
        eventually(Path("ready").exists)
        raise ValueError("ValueError")

    with pytest.raises(Exception, match="ValueError"):
        reply()
    unblock()
    everything_comes_back(manager)
