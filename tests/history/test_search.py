"""Finding calls: cursors, ids, and how much work a page takes. test_selections.py checks what is found."""

import math
import re
import time
from contextlib import closing

import pytest
from support.history import EVERYTHING, call

from benchmarks import traffic
from gpu_dash.core.clock import DAY_S
from gpu_dash.history import Store, page_reader
from gpu_dash.history.rows import Batch
from gpu_dash.history.search import SORTS, CallFilter, calls_with_id, find_calls
from gpu_dash.history.selection import FAULTS

NOW = time.time()
ALL_CALLS = CallFilter(EVERYTHING)


@pytest.fixture
def store():
    with closing(Store(None)) as store:
        yield store


@pytest.mark.parametrize("sort", SORTS)
def test_calls_that_tie_in_everything_are_listed_once_while_new_ones_arrive(store, sort):
    store.add(Batch([call(number, at=NOW, run_s=0.1 + 0.2, peak_memory_mb=math.inf) for number in range(7)]))
    pages = [find_calls(store, ALL_CALLS, sort, limit=2)]
    while (cursor := pages[-1].next) is not None:
        assert re.fullmatch(r"[\w-]+", cursor, re.ASCII)
        store.add(Batch([call(f"new {len(pages)}", at=NOW + 1, run_s=9)]))
        pages.append(find_calls(store, ALL_CALLS, sort, cursor, limit=2))

    old = [each for page in pages for each in page.calls if each.started_at == NOW]
    assert sorted(each.id for each in old) == list("0123456") and old[0].run_s == 0.1 + 0.2


def test_a_bad_cursor_or_order_is_refused(store):
    store.add(Batch([call(1), call(2)]))
    good = find_calls(store, ALL_CALLS, "oldest", limit=1).next

    for cursor in ("", "é", "!" + good, good[1:], good + "AAAA", "_" * len(good)):
        with pytest.raises(ValueError, match="cursor"):
            find_calls(store, ALL_CALLS, "oldest", cursor)
    with pytest.raises(ValueError, match="cursor"):
        find_calls(store, ALL_CALLS, "newest", good)
    with pytest.raises(ValueError, match="order"):
        find_calls(store, ALL_CALLS, "rowid")


def test_a_call_is_found_by_the_start_of_its_id(store):
    store.add(Batch([call(name, at=NOW + n) for n, name in enumerate(["ab00", "abff", "ac00", "a%"])]))

    found = {
        start: [c.id for c in calls_with_id(store, start)] for start in ("ab", "ac00", "a%", "_", "\udce9")
    }

    assert found == {"ab": ["abff", "ab00"], "ac00": ["ac00"], "a%": ["a%"], "_": [], "\udce9": []}


@pytest.fixture(scope="module")
def small_and_large():
    with closing(Store(None)) as small, closing(Store(None)) as large:
        for store, count in ((small, 2000), (large, 16_000)):
            traffic.fill(store, count, NOW - DAY_S, NOW, error_text=True)
        yield small, large


@pytest.mark.parametrize("sort", SORTS)
@pytest.mark.parametrize(
    "filter",
    [
        CallFilter(EVERYTHING._replace(outcome="ok")),
        CallFilter(EVERYTHING._replace(outcome=FAULTS), source="browser"),
        CallFilter(EVERYTHING._replace(function="caption")),
        CallFilter(EVERYTHING, source="mcp"),
        CallFilter(EVERYTHING, visitor="nobody"),
        CallFilter(EVERYTHING, text="no message has this"),
        CallFilter(EVERYTHING, text="1234"),
    ],
    ids=[
        "ok",
        "faults",
        "short function",
        "no such source",
        "no such visitor",
        "no such text",
        "rare number",
    ],
)
def test_a_deep_page_of_eight_times_the_calls_takes_few_more_instructions(
    small_and_large, monkeypatch, filter, sort
):
    monkeypatch.setattr(page_reader, "_FEW_CALLS", 10)
    ticks = []
    for store in small_and_large:
        matches = len(find_calls(store, filter, sort, limit=10**6).calls)
        cursor = find_calls(store, filter, sort, limit=1 + matches // 2).next
        ticks.append(count := [])
        store._db.set_progress_handler(lambda count=count: count.append(1), 100)
        find_calls(store, filter, sort, cursor, limit=5)
        store._db.set_progress_handler(None, 0)

    assert len(ticks[1]) < 3 * len(ticks[0]) + 10


def test_a_message_full_of_numbers_adds_one_entry_to_their_index_and_is_still_found(store):
    store.add(Batch([call(1, "error", error=str([*range(1000, 1300)]))]))

    assert store.query("SELECT count(*) FROM message_numbers") == [(1,)]
    found = {
        text: len(find_calls(store, CallFilter(EVERYTHING, text=text)).calls) for text in ("1234", "1300")
    }
    assert found == {"1234": 1, "1300": 0}


def test_a_rare_number_is_found_without_reading_the_other_messages_of_its_week(store):
    def ticks_to_find_it(numbers):
        store.add(Batch([call(n, "error", at=NOW - n / 1000, error=f"got {n} rows") for n in numbers]))
        ticks = []
        store._db.set_progress_handler(lambda: ticks.append(1), 100)
        page = find_calls(store, CallFilter(EVERYTHING, text="1234"))
        store._db.set_progress_handler(None, 0)
        assert [each.id for each in page.calls] == ["1234"]
        return len(ticks)

    among_few = ticks_to_find_it(range(1000, 1400))

    assert ticks_to_find_it(range(1400, 4200)) < 3 * among_few + 10
