"""What a call prints or logs is kept with it, and still goes where it went."""

import io
import logging.handlers
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.processes import python
from support.profiles import explained
from support.stats import draw

from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.history.snapshot import take
from gpu_dash.profiling.output import Output


@pytest.mark.everywhere
def test_prints_and_logs_are_kept_once_and_in_order(decorate, manager):
    log = logging.Logger("app")
    log.addHandler(to_file := logging.handlers.RotatingFileHandler("app.log", maxBytes=9999, delay=True))
    to_file.setLevel(logging.INFO)

    @decorate
    def work(name):
        print("hello", name)
        print("\x1b[31mred\x1b[0m", "hf_" + "a" * 30, file=sys.stderr)
        log.warning("to a handler that is %s", "elsewhere")
        log.debug("to no handler")
        (helper := threading.Thread(target=print, args=("from a helper",))).start()
        helper.join()

    work("first")
    print("between calls")
    work("<b>second")

    expected = "hello <b>second\nred [token removed]\nto a handler that is elsewhere\nfrom a helper\n"
    assert explained(manager).output == expected
    page = draw(manager, f"call={manager.recent_calls(1)[0].id}")["page"]
    assert "hello &lt;b&gt;second" in page


@pytest.mark.parametrize("isolate", [False, True])
def test_it_still_reaches_the_log_once_through_handlers_from_before_and_after(isolate):
    printed = python(
        f"""
        import logging, sys
        logging.basicConfig(format="early %(message)s")
        from gpu_dash import get_gpu_manager, zerogpu_decorator
        stream = sys.stdout

        @zerogpu_decorator(isolate={isolate})
        def work():
            print("printed")
            logging.warning("logged")

        work()
        assert sys.stdout is stream
        call_id = get_gpu_manager().recent_calls()[0].id
        assert get_gpu_manager()._engine.history.details.output_of(call_id) == "printed\\nearly logged\\n"
        """
    )
    assert sorted(printed.splitlines()) == ["early logged", "printed"]


def test_overlapping_calls_keep_their_output_apart(manager):
    both = threading.Barrier(2)

    @zerogpu_decorator
    def work(word):
        for _ in range(3):
            both.wait()
            print(word)

    with ThreadPoolExecutor(2) as callers:
        list(callers.map(work, "ab"))
    assert {explained(manager, record.id).output for record in manager.recent_calls()} == {
        "a\n" * 3,
        "b\n" * 3,
    }


@pytest.mark.everywhere
def test_a_flood_keeps_its_start_and_its_end(decorate, manager):
    decorate(lambda: [print(number, "🐈" * 20) for number in range(1000)] and None)()
    output = explained(manager).output
    assert output.startswith("0 🐈") and output.endswith(f"999 {'🐈' * 20}\n")
    assert "characters left out]" in output and len(output) < 8100


def test_a_progress_bar_takes_one_line():
    output = Output()
    for piece in ["start\r\n", *(f"\r{done} %" for done in range(5000)), "\n", "a\r", "b\r", "\nend"]:
        kept = output.add(piece)
    assert kept == "start\n4999 %\nb\nend"


@pytest.mark.parametrize("stores", [False, True])
def test_it_reaches_the_disk_only_with_store_error_text(tmp_path, stores):
    manager = GPUResourceManager(
        False, settings=Settings(store_error_text=stores, archive_dir=tmp_path / "bucket")
    )
    zerogpu_decorator(print, manager=manager)("a private prompt")
    assert explained(manager).output == "a private prompt\n"
    manager._engine.history.save()

    for path, folder in ((tmp_path / "home/history.sqlite3", None), (Path("/nowhere"), tmp_path / "bucket")):
        with take(path, folder) as copy:
            assert copy.store.query("SELECT output FROM profiles") == [("a private prompt\n",)] * stores


def test_a_shared_pool_works_for_whichever_call_gave_it_the_task(manager):
    first_has_printed, second_has_ended = threading.Event(), threading.Event()

    @zerogpu_decorator
    def work(word):
        pool.submit(print, word).result()
        first_has_printed.set()
        assert word == "second" or second_has_ended.wait(60)

    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(1) as caller:
        first = caller.submit(work, "first")
        assert first_has_printed.wait(60)
        work("second")
        second_has_ended.set()
        first.result()
    assert [explained(manager, record.id).output for record in manager.recent_calls()] == [
        "first\n",
        "second\n",
    ]


def test_a_proxy_for_stdout_and_a_handler_that_reads_the_stack_work_as_before(manager, monkeypatch):
    targets, sources = [io.StringIO()], []

    class Proxy:
        def __getattr__(self, name):
            return getattr(targets[-1], name)

    class FindsItsCaller(logging.Handler):
        def emit(self, record):
            frame = sys._getframe(1)
            while frame.f_code.co_filename == logging.__file__:
                frame = frame.f_back
            sources.append(frame.f_code.co_name)

    @zerogpu_decorator
    def work():
        targets.append(io.StringIO())
        print("mine")
        log.warning("hello")

    (log := logging.Logger("app")).addHandler(FindsItsCaller())
    monkeypatch.setattr(sys, "stdout", Proxy())
    work()
    assert ([target.getvalue() for target in targets], sources) == (["", "mine\n"], ["work"])


def test_a_threads_uncaught_exception_is_kept():
    printed = python(
        """
        import threading
        from gpu_dash import get_gpu_manager, zerogpu_decorator

        @zerogpu_decorator
        def work():
            (thread := threading.Thread(target=lambda: 1 / 0)).start()
            thread.join()

        work()
        manager = get_gpu_manager()
        output = manager._engine.history.details.output_of(manager.recent_calls()[0].id)
        assert output.endswith("ZeroDivisionError: division by zero\\n"), output
        """
    )
    assert printed.count("ZeroDivisionError") == 1
