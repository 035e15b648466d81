"""Every read of a selection agrees with a plain loop over the stored calls, for random selections."""

import collections
import itertools
import math
import random
import time
from contextlib import closing
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from benchmarks import traffic
from gpu_dash.core.clock import DAY_S
from gpu_dash.core.records import CAUSED_BY_VISITOR, TURNED_AWAY
from gpu_dash.history import Store, message_numbers, page_reader, pruning, rollup_tables, slot_reads
from gpu_dash.history.kinds import group_key
from gpu_dash.history.rows import Batch, held_s
from gpu_dash.history.search import SORTS, CallFilter, find_calls
from gpu_dash.history.selection import FAULTS, Selection
from gpu_dash.insights import steps, summaries, visitors
from gpu_dash.insights.failure_groups import failure_groups

NOW = time.time()
ZONES = ["UTC", "Asia/Kolkata", "Asia/Kathmandu", "America/New_York", "Australia/Lord_Howe"]
MESSAGES = ["100% of a_b", 'it\'s "NEAR" OR * [x]', "Größe ÜBER Ошибка", "nul\0inside", "two  spaces"]
MESSAGES += ["asked for 90817263544536 bytes", " ".join(map(str, range(700, 780)))]
TEXTS = ["%", "_", "A_B", "'S \"", "or *", "[x]", "über", "ошИбка", "größe", "\0in", "o  s", " ", "\udce9"]
TEXTS += ["valueerr", "QUOTA", "limit", "12", "e", "no such text", "a%b", "stopped. No"]
TEXTS += ["512", "123", "1234", "x 512.", "1726354453", "536 BYTES", "9081726999", "741 742", "741 743"]


def made_up_calls():
    """Return old, dense and recent calls, with ties, calls on the bounds of slots, and unknown values."""
    chance = random.Random(0)
    spans = [(1200, 20 * DAY_S, 0), (500, 3 * DAY_S + 4000, 3 * DAY_S), (400, 5 * 3600, 0), (200, 200, 0)]
    for seed, (count, start_s, end_s) in enumerate(spans):
        for call in traffic.calls(count, NOW - start_s, NOW - end_s, seed, error_text=True):
            width = chance.choice([5, 300, 1800, DAY_S])
            oddities = [
                {"started_at": float(call.started_at // width * width)},
                {"outcome": "later_outcome", "source": "later_source", "error_type": "Größe"},
                {"outcome": "error", "error": chance.choice(MESSAGES), "error_type": "KeyError"},
                {"outcome": "error", "chained_error": chance.choice(MESSAGES), "source": "mcp"},
                {"queue_s": None, "visitor": None, "device": "cpu", "overhead_s": 0.25},
                {"wait_s": None, "peak_memory_mb": 512.0, "run_s": 2.0},
                {"visitor": "on-every-day", "repeats": 2},
            ]
            yield call._replace(**chance.choice(oddities)) if chance.random() < 0.4 else call


@pytest.fixture(scope="module", params=["new", "pruned", "rebuilt", "half rebuilt"])
def store(request):
    calls = list(made_up_calls())
    random.Random(1).shuffle(calls)
    with closing(Store(None)) as store, pytest.MonkeyPatch.context() as patch:
        patch.setattr(page_reader, "_FEW_CALLS", 40)
        patch.setattr(page_reader, "_CALLS_PER_SCAN", 150)
        patch.setattr(slot_reads, "_CALLS_PER_READ", 30)
        patch.setattr(slot_reads, "_RUNS_PER_READ", 30)
        patch.setattr(steps, "_MAX_SINGLE_CALLS", 100)
        patch.setattr(rollup_tables, "_CALLS_PER_STEP", 200)
        patch.setattr(message_numbers, "_RARE_CALLS", 40)
        for start in range(9):
            store.add(Batch(calls[start::9]))
            if start == 7:  # The last batch then outdates the stored totals of most days.
                store.rollups.finish_rebuild()
        for _ in range(5):
            store.rollups.rebuild_step()
        if request.param == "pruned":
            pruning.prune(store, NOW - 3 * DAY_S - 2000.5, math.inf, NOW + 3 * 3600)
        elif request.param != "new":
            with store.transaction() as connection:
                connection.execute("UPDATE rollup_state SET layout = 'another'")
                connection.execute("UPDATE calls SET kind = nullif(rowid % 3, 0)")
            for _ in range(5 if request.param == "half rebuilt" else 99):
                store.rollups.rebuild_step()
        assert store.rollups.is_complete() == (request.param != "half rebuilt")
        store.all_calls = store.calls_after(0, "", 10**6)
        yield store


def random_selection(chance, calls):
    at = chance.choice(calls).started_at
    since = at - chance.choice([0, 1, 100, 5000, DAY_S, 30 * DAY_S]) * chance.random()
    until = at + chance.choice([1, 100, 5000, DAY_S, 30 * DAY_S]) * chance.random()
    if chance.random() < 0.2:
        since, until = sorted(call.started_at for call in chance.sample(calls, 2))
    function = chance.choice([None, None, None, None, "caption", "generate", "no such"])
    outcome = chance.choice([*[None] * 6, FAULTS, FAULTS, "ok", "cancelled", "queue_full", "later_outcome"])
    return Selection(since, until, function, outcome)


def is_fault(call):
    return call.outcome not in ("ok", *CAUSED_BY_VISITOR)


def selected(calls, selection):
    return [
        call
        for call in calls
        if selection.since <= call.started_at < selection.until
        and selection.function in (None, call.function)
        and (is_fault(call) if selection.outcome == FAULTS else selection.outcome in (None, call.outcome))
    ]


def counted_calls(store, selection):
    """Return the selected calls that the roll-ups have reached, with merged records repeated."""
    since = max(selection.since, store.rollups.complete_since())
    calls = selected(store.all_calls, selection._replace(since=since))
    return [call for call in calls for _ in range(1 + (call.repeats or 0))]


def whole_wait_s(call):
    return None if call.queue_s is None and call.wait_s is None else (call.queue_s or 0) + (call.wait_s or 0)


def known(values):
    return [value for value in values if value is not None]


def assert_totals(totals, calls):
    times, waits = sorted(known(call.run_s for call in calls)), known(map(whole_wait_s, calls))
    queued, ran = known(call.queue_s for call in calls), [call for call in calls if call.run_s is not None]
    sums = {"calls": len(calls), "ran": len(times), "run_s": sum(times), "queued": len(queued)}
    sums |= {"queue_s": sum(queued), "waited": len(waits), "whole_wait_s": sum(waits)}
    sums |= {"api": sum(call.source == "api" for call in calls), "cold": sum(bool(c.cold) for c in ran)}
    sums["gpu_s"] = sum(held_s(call) for call in ran if call.device != "cpu")
    assert {name: totals.sums[name] for name in sums} == pytest.approx(sums)
    assert totals.outcomes == collections.Counter(call.outcome for call in calls)
    assert totals.faults == sum(map(is_fault, calls))
    assert totals.maxima["peak_memory_mb"] == max(known(c.peak_memory_mb for c in calls), default=None)
    maxima = [totals.maxima["run_s"], totals.maxima["whole_wait_s"]]
    assert maxima == pytest.approx([max(times, default=None), max(waits, default=None)])
    exact = [times[math.ceil(len(times) * percent / 100) - 1] for percent in (50, 95, 99) if times]
    assert totals.percentiles == (pytest.approx(exact, rel=0.02) if times else (None,) * 3)


def in_steps(calls, edges):
    return [[c for c in calls if since <= c.started_at < until] for since, until in itertools.pairwise(edges)]


def test_totals_and_failure_groups_cover_exactly_the_selection(store):
    chance, first_at = random.Random(2), {}
    for call in counted_calls(store, Selection(0, math.inf)):
        first_at.setdefault(group_key(call), call.started_at)
    for _ in range(40):
        selection = random_selection(chance, store.all_calls)
        edges = steps.steps_for(store, selection, ZoneInfo(chance.choice(ZONES))).edges
        calls, summary = counted_calls(store, selection), summaries.summarise(store, selection, edges)

        assert_totals(summary.whole, calls)
        assert_totals(summaries.summarise(store, selection).whole, calls)
        for totals, own in zip(summary.by_step, in_steps(calls, edges), strict=True):
            assert_totals(totals, own)
        assert summary.by_function.keys() == summary.memory.keys() == {call.function for call in calls}
        for name, totals in summary.by_function.items():
            assert_totals(totals, own := [call for call in calls if call.function == name])
            peaks = [
                max(known(c.peak_memory_mb for c in step), default=None) for step in in_steps(own, edges)
            ]
            assert [peak for peak, _ in summary.memory[name]] == peaks

        members = collections.defaultdict(list)
        for call in calls:
            if call.outcome != "ok" and (call.outcome != "cancelled" or selection.outcome == "cancelled"):
                members[group_key(call)].append(call)
        groups = failure_groups(store, selection, edges)
        assert sorted(group.key for group in groups) == sorted(members)
        for group in groups:
            own = members[group.key]
            assert (group.calls, group.trend) == (len(own), [*map(len, in_steps(own, edges))])
            assert (group.first_at, group.last_at) == (first_at[group.key], own[-1].started_at)
            assert group.last_id in [call.id for call in own if call.started_at == group.last_at]


def test_visitors_are_counted_exactly(store):
    chance = random.Random(3)
    for _ in range(40):
        selection = random_selection(chance, store.all_calls)
        calls, found = counted_calls(store, selection), visitors.count_visitors(store, selection)
        callers, day_s = collections.defaultdict(list), collections.Counter()
        for call in calls:
            day_s[call.started_at // DAY_S * DAY_S] += held_s(call)
            if call.visitor is not None:
                callers[call.started_at // DAY_S * DAY_S, call.visitor].append(call)
        by_day, top_s = [], 0
        for day in sorted({day for day, _ in callers}):
            each = [own for key, own in callers.items() if key[0] == day]
            turned_away = sum(any(call.outcome in TURNED_AWAY for call in own) for own in each)
            by_day.append((day, len(each), turned_away, sum(any(map(is_fault, own)) for own in each)))
            top_s += sum(sorted(sum(map(held_s, own)) for own in each)[-5:])
        held = sorted((sum(map(held_s, own)) for own in callers.values()), reverse=True)

        assert [(day.day, day.callers, day.turned_away, day.met_fault) for day in found.by_day] == by_day
        outcomes = ({call.outcome for call in own} for own in callers.values())
        assert found.by_outcome == collections.Counter(itertools.chain(*outcomes))
        assert found.top_share == pytest.approx(top_s / day_s.total() if by_day and day_s.total() else None)
        assert [heavy.held_s for heavy in found.heaviest] == pytest.approx([s for s in held[:10] if s])
        for heavy in found.heaviest:
            assert heavy.calls == len(callers[heavy.day, heavy.visitor])
            assert heavy.share == pytest.approx(heavy.held_s / day_s[heavy.day])
        keys = ({group_key(call) for call in own if call.outcome != "ok"} for own in callers.values())
        assert visitors.visitors_by_group(store, selection) == collections.Counter(itertools.chain(*keys))


def matches(call, filter):
    texts = known([call.error_type, call.error, call.chained_error])
    return (
        filter.source in (None, call.source)
        and filter.visitor in (None, call.visitor)
        and (filter.group is None or filter.group == group_key(call))
        and (
            not filter.text
            or call.id in filter.text_ids
            or any(filter.text.casefold() in text.casefold() for text in texts)
        )
    )


def random_filter(chance, calls):
    selection = random_selection(chance, calls)
    if chance.random() < 0.5:
        selection = selection._replace(since=0, until=math.inf)
    like = chance.choice(selected(calls, selection) or calls)
    options = {
        "source": like.source,
        "visitor": chance.choice([like.visitor, like.visitor, "on-every-day", "nobody"]),
        "group": group_key(like) if like.outcome != "ok" else None,
        "text": chance.choice(TEXTS),
        "text_ids": [call.id for call in chance.sample(calls, 60)],
    }
    return CallFilter(selection, **{name: value for name, value in options.items() if chance.random() < 0.3})


@pytest.mark.parametrize("sort", SORTS)
def test_pages_list_each_matching_call_once_and_in_order(store, sort):
    def place(call):
        value = {"duration": call.run_s, "memory": call.peak_memory_mb, "wait": whole_wait_s(call)}.get(
            sort, 0
        )
        return -math.inf if value is None else value, call.started_at

    chance, calls = random.Random(sort), store.all_calls
    texts = [CallFilter(Selection(0, math.inf), text=text) for text in TEXTS[SORTS.index(sort) :: 5]]
    for filter in [*texts, *(random_filter(chance, calls) for _ in range(60))]:
        expected = [call for call in selected(calls, filter.selection) if matches(call, filter)]
        limit = 1 + len(expected) // chance.choice([1, 3, 12])
        pages = [find_calls(store, filter, sort, limit=limit)]
        while pages[-1].next is not None:
            pages.append(find_calls(store, filter, sort, pages[-1].next, limit))
        found = [call for page in pages for call in page.calls]

        assert sorted(found) == sorted(expected), filter
        assert [*map(place, found)] == sorted(map(place, found), reverse=sort != "oldest"), filter
        assert len(pages) == max(1, math.ceil(len(found) / limit))


@pytest.mark.parametrize("zone", [*map(ZoneInfo, [*ZONES, "America/Havana"])], ids=str)
def test_steps_lie_on_round_times_of_the_wall_clock(zone):
    chance = random.Random(4)
    changes = [datetime(2025, *day, tzinfo=zone).timestamp() for day in [(3, 9), (4, 6), (10, 5), (11, 2)]]
    with closing(Store(None)) as store:
        for _ in range(300):
            span_s = 10 ** chance.uniform(0, 8)
            since = chance.choice(changes) + chance.uniform(0, 7200) - span_s * chance.random()
            edges, step_s = steps.steps_for(store, Selection(since, since + span_s), zone)

            assert (edges[0], edges[-1]) == (since, since + span_s) and min(span_s, 27) <= len(edges) <= 100
            assert all(0 < b - a <= step_s + 3600 * (step_s > 1800) for a, b in itertools.pairwise(edges))
            for at in edges[1:-1]:
                wall, before = (datetime.fromtimestamp(each, zone) for each in (at, at - 1))
                is_round = (wall.hour * 3600 + wall.minute * 60 + wall.second) % step_s == 0
                assert is_round or wall.utcoffset() != before.utcoffset()  # The round time was skipped.
