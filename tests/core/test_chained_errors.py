"""The causes of a chained exception are recorded, whichever runner ran the function."""

import asyncio

import pytest

from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.core import failures, tracebacks
from gpu_dash.runners.workers import shared_status

CAUSES = "OSError: two lines\nKeyError: 'x'"


def fail():
    try:
        try:
            {}["x"]
        except KeyError:
            raise OSError("two\nlines")  # noqa: B904 - an implicit cause counts too.
    except OSError as error:
        raise ValueError("outer") from error


def stream():
    yield fail()


async def awaited():
    fail()


def messages_of_last_call(manager):
    history = manager._engine.history
    call = history.messages.restore(history.store().latest_calls(1)[0])
    return call.error, call.chained_error


@pytest.mark.everywhere
@pytest.mark.parametrize("function", [fail, stream, awaited])
def test_causes_cross_every_runner(function, decorate, manager):
    with pytest.raises(Exception, match=r"outer|ValueError"):
        result = decorate(function)()
        asyncio.run(result) if function is awaited else list(result)
    assert messages_of_last_call(manager) == ("outer", CAUSES)


@pytest.mark.everywhere
def test_an_error_with_no_cause_has_none(decorate, manager):
    with pytest.raises(Exception, match=r"division|Division"):
        decorate(lambda: 1 / 0)()
    assert messages_of_last_call(manager) == ("division by zero", None)


def test_a_check_and_a_fallback_record_their_causes():
    manager = GPUResourceManager(enable_gpu=False, max_concurrent=1, settings=Settings(max_wait_s=0))

    @zerogpu_decorator(manager=manager)
    def hold_the_slot():
        yield

    next(holder := hold_the_slot())
    for option in ("check", "fallback"):
        with pytest.raises(ValueError):
            zerogpu_decorator(lambda: None, manager=manager, **{option: fail})()
        assert messages_of_last_call(manager) == ("outer", CAUSES)
    holder.close()


def test_a_suppressed_cause_is_left_out_and_a_cycle_ends():
    first, second = ValueError("first"), KeyError()
    first.__context__, second.__context__ = second, first
    assert tracebacks.format_causes(first) == "KeyError"
    first.__suppress_context__ = True
    assert tracebacks.format_causes(first) is None


@pytest.mark.parametrize("letter", ["\x00", "\ud800", "😀"], ids=ascii)
@pytest.mark.parametrize("links", [2, 50])
def test_the_largest_failure_fits_a_workers_slot(letter, links):
    error = None
    for _ in range(links):
        error, cause = ValueError(letter * 10_000), error
        error.__cause__ = cause
    failure = failures.from_exception(error)._replace(traceback="\x00" * 10_000)
    assert len(failure.chained_error) <= 1510
    table = shared_status.StatusTable()
    (status := table.take()).fail(failure, 1)
    assert table.attach(status.slot).failure().chained_error == failure.chained_error
