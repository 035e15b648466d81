"""What counts as a regression, and what a deploy's report says."""

import random
import time

import pytest
from support.deploys import FACTS, UPGRADED, add_deploy, error_at, made_call
from support.profiles import profile_row

from benchmarks import deploys as benchmark
from gpu_dash.core.profile import Frame, Profile, Stack
from gpu_dash.history import Store
from gpu_dash.history.details import table as profiles
from gpu_dash.insights.deploys import origins, timeline
from gpu_dash.insights.deploys.report import Report

EDITED = FACTS | {"file app.py": "bbbbbbbbbbbb"}


@pytest.fixture
def store():
    store = Store(None)
    yield store
    store.close()


@pytest.fixture
def report(store):
    def report(before, after, facts=UPGRADED):
        add_deploy(store, FACTS, time.time() - 9000, before)
        add_deploy(store, facts, time.time() - 5000, after)
        return Report(timeline.read(store)[0])

    return report


def renders(count, steps=(10, 20, 40), speed=1, seed=0, mb_per_step=50, limit_s=99, **figures):
    chance, calls = random.Random(f"{seed} {speed} {steps}"), []
    for _ in range(count):
        own = {"steps": chance.choice(steps), "seed": chance.randrange(2**31)} | figures
        run_s = (0.5 + 0.1 * own["steps"]) * speed * chance.lognormvariate(0, 0.05)
        outcome = "ok" if run_s < limit_s else "time_limit"
        calls.append(made_call(min(run_s, limit_s), outcome, own, peak_memory_mb=mb_per_step * own["steps"]))
    return calls


def kinds(report):
    return [regression.kind for regression in report.regressions]


def test_a_slowdown_is_found_even_though_the_requests_got_smaller(report):
    found = report(renders(60), renders(30, steps=(10,), speed=1.25))

    assert found.regressions[0][:2] == ("f", "slower") and len(found.regressions) == 1
    assert found.functions[0].run_s[:3] == ("worse", pytest.approx(1.5, 0.05), pytest.approx(1.875, 0.05))


def test_larger_requests_are_no_regression_in_time_memory_or_failures(report):
    found = report(renders(90, limit_s=4.5), renders(60, steps=(40,), limit_s=4.5))

    (function,) = found.functions
    assert kinds(found) == [] and function.failures.after > 0.3
    assert (function.run_s.verdict, function.memory_mb.verdict) == ("same", "same")


@pytest.mark.parametrize("steps", [(80,), (80, 90, 100)])
def test_requests_of_a_size_that_was_never_seen_are_not_compared(report, steps):
    found = report(renders(90, limit_s=9), renders(60, steps=steps, limit_s=9))

    assert kinds(found) == [] and found.functions[0].run_s.verdict == "too_few"


@pytest.mark.parametrize(("before", "after"), [(9, 50), (50, 9), (0, 20)])
def test_with_too_few_calls_it_says_so(report, before, after):
    found = report(renders(before), renders(after, speed=3))

    assert kinds(found) == [] and found.as_json()["functions"][0]["run_s"]["verdict"] == "too_few"


def test_more_memory_is_a_regression_and_a_faster_run_is_not(report):
    found = report(renders(40), renders(40, speed=0.7, mb_per_step=65))

    assert kinds(found) == ["more_memory"] and found.functions[0].run_s.verdict == "better"
    assert found.functions[0].memory_mb.ratio == pytest.approx(1.3, 0.01)


def test_a_new_parameter_does_not_hide_a_slowdown(report):
    assert kinds(report(renders(40), renders(40, speed=1.5, guidance=7.5), EDITED)) == ["slower"]


def test_an_optional_input_that_visitors_now_give_is_no_slowdown(report):
    assert kinds(report(renders(40), renders(40, speed=1.5, **{"pixels(image)": 9000}))) == []


def test_more_cold_starts_and_overlaps_are_no_slowdown_but_a_longer_cold_start_is_shown(report):
    def calls(cold, overlapped, startup_s):
        warm = [made_call(1, cold=False)] * (100 - cold - overlapped)
        return (
            warm
            + [made_call(2, cold=True, startup_s=startup_s)] * cold
            + [made_call(3, cold=False, memory_shared=True)] * overlapped
        )

    found = report(calls(15, 10, 2), calls(50, 45, 5))

    assert kinds(found) == [] and found.functions[0].cold_start_s[:3] == ("worse", pytest.approx(2), 5)


def test_a_change_of_under_two_milliseconds_and_a_few_stalls_are_no_slowdown(report):
    stalls = [made_call(30, function="g")] * 3 + [made_call(1, function="g")] * 27
    found = report(
        [made_call(0.0001)] * 30 + [made_call(1, function="g")] * 30, [made_call(0.0005)] * 30 + stalls
    )

    assert [each.run_s.verdict for each in found.functions] == ["same", "same"]


def test_a_failure_that_is_new_and_frequent_is_a_regression(report):
    found = report([made_call()] * 30, [error_at(5)] * 3)

    assert found.regressions == [
        ("f", "new_failure", "f fails in a new way (error) in 3 of its first 3 calls.")
    ]


def test_one_new_failure_is_listed_but_is_no_regression(report):
    found = report([made_call()] * 30, [made_call()] * 29 + [error_at(5)])

    assert (
        kinds(found) == []
        and found.as_json()["functions"][0]["new_failures"][0]["place"] == "/app/app.py:5 in f"
    )


def test_an_old_failure_on_a_line_that_moved_is_not_new_but_can_be_more_frequent(report):
    found = report([made_call()] * 58 + [error_at(5)] * 2, [made_call(), error_at(9)] * 20, EDITED)

    assert kinds(found) == ["more_failures"] and found.functions[0].new_failures == []
    assert found.regressions[0].reason == "f fails in 50 % of its calls at equal inputs, up from 3 %."


def test_what_visitors_and_the_platform_cause_is_left_out(report):
    others = [made_call(None, outcome) for outcome in ("no_gpu", "busy", "quota_exceeded", "cancelled")]
    found = report([made_call()] * 30, [made_call(), made_call(9, fallback_reason="no_gpu"), *others] * 20)

    assert kinds(found) == [] and found.functions[0].calls_after == 20


def test_a_failure_began_where_its_line_of_code_first_failed(store):
    first, _ = add_deploy(store, FACTS, time.time() - 900, [error_at(5, function="é\"'"), made_call()])
    moved, other = add_deploy(
        store,
        EDITED,
        time.time() - 500,
        [error_at(9, function="é\"'"), error_at(5, "y = other[key]", function="é\"'")],
    )

    found = origins.began_in(store, [moved, other])

    assert (found[moved.id].id, found[other.id].id) == (first.deploy, other.deploy)


def test_a_rollback_is_a_deploy_and_each_side_has_only_its_own_calls(store):
    now = time.time()
    for number, (facts, run_s) in enumerate([(FACTS, 1), (UPGRADED, 2), (UPGRADED, 2), (FACTS, 1)]):
        add_deploy(store, facts, now - 400 + 100 * number, [made_call(run_s)] * 15)

    back, upgrade, first = deploys = timeline.read(store)

    assert (
        back.id == first.id
        and back.summary == "back to an earlier deploy; same code; transformers 5.27 to 5.26"
    )
    assert Report(upgrade).functions[0][1:3] == (15, 30) and kinds(Report(upgrade)) == ["slower"]
    assert Report(back).functions[0][1:3] == (30, 15) and Report(back).functions[0].run_s.verdict == "better"
    assert timeline.find(deploys, first.id, now - 390) is first and timeline.find(deploys, first.id) is back


def test_the_line_that_grew_is_found_though_lines_moved_and_the_old_calls_are_long_past(store, monkeypatch):
    def add(facts, at, seconds_by_line):
        frames = [Frame("/app/app.py", line, "f", source) for line, source in seconds_by_line]
        stacks = [Stack((number,), None, seconds) for number, seconds in enumerate(seconds_by_line.values())]
        calls = add_deploy(store, facts, at, [made_call(sum(seconds_by_line.values()))] * 60)
        profiles.add(store, [profile_row(each, Profile(frames=frames, stacks=stacks)) for each in calls])

    add(FACTS, time.time() - 900, {(5, "image = pipe(prompt)"): 4, (6, "save(image)"): 0.5})
    add(EDITED, time.time() - 500, {(8, "image = pipe(prompt, 1)"): 4, (9, "save(image)"): 2})
    monkeypatch.setattr(profiles, "LATEST_CALLS", 10)
    monkeypatch.setattr(
        profiles, "_OLDER_TO_DELETE", "SELECT rowid FROM profiles WHERE started_at < :recent_since"
    )
    profiles.prune(store, 2**30)

    grown = Report(timeline.read(store)[0]).as_json()["functions"][0]["grown_line"]

    assert store.query("SELECT count(*) FROM profiles") == [(2 * profiles.LAST_PER_DEPLOY,)]
    assert (grown["line"], grown["before_s"], grown["after_s"]) == (9, pytest.approx(0.5), pytest.approx(2))


@pytest.mark.parametrize("scenario", benchmark.SCENARIOS)
def test_a_short_run_of_the_benchmark(scenario):
    share = benchmark.share_flagged(benchmark.WORKLOADS, scenario, 21)

    assert share >= 0.9 if "slower" in scenario else share == 0


@pytest.mark.parametrize("cold_before", [0, 1, 30])
def test_a_deploy_that_breaks_every_call_is_found_though_each_failure_makes_the_next_call_cold(
    report, cold_before
):
    before = [made_call(3, cold=True)] * cold_before + [made_call(1, cold=False)] * (30 - cold_before)

    assert kinds(report(before, [error_at(5, cold=True)] * 4)) == ["new_failure"]


def test_a_deploy_with_too_few_calls_hides_nothing_from_the_next(store):
    now = time.time()
    (first, *_) = add_deploy(store, FACTS, now - 900, [made_call(1)] * 30)
    add_deploy(store, UPGRADED, now - 600, [made_call(2), error_at(5)])
    add_deploy(store, UPGRADED | {"file app.py": "b"}, now - 300, [made_call(2), error_at(5)] * 15)

    last, brief, _ = map(Report, timeline.read(store))

    assert brief.regressions_if_known is None and kinds(last) == ["new_failure", "slower"]
    assert last.as_json()["functions"][0]["compared_with"] == first.deploy
    assert last.regressions[1].reason.endswith(
        f"up from 1 s. That is against deploy {first.deploy}, the last with enough calls."
        " Since then: code changed in app.py; transformers 5.26 to 5.27."
    )


TYPO, CORRECTED = 'raise ValueError("the promt is empty")', 'raise ValueError("The prompt is empty.")'


@pytest.mark.parametrize(
    ("later", "found"),
    [
        ([made_call()] * 4 + [error_at(5, CORRECTED)], []),
        ([error_at(5, CORRECTED)] * 5, ["more_failures"]),
        ([made_call(), made_call(), error_at(5, TYPO), error_at(7, CORRECTED)], ["new_failure"]),
        ([made_call()] * 4 + [error_at(5, "x = table[key]")], ["new_failure"]),
    ],
    ids=["edited", "edited and broken", "another line like it", "another line"],
)
def test_an_edit_to_a_line_that_already_failed_is_no_new_failure(report, later, found):
    assert kinds(report(([made_call()] * 4 + [error_at(5, TYPO)]) * 20, later * 20, EDITED)) == found


def test_a_model_that_a_start_had_not_loaded_yet_is_no_change(store):
    one, both = {"model me/a": "1"}, {"model me/a": "1", "model me/b": "1"}
    starts = [{}, both, one, {}, {"model me/a": "2"}, {}, {"model me/c": "1"}]
    for number, models in enumerate(starts):
        add_deploy(store, FACTS | models, time.time() - 900 + 50 * number, [made_call()] * 5)
    add_deploy(store, UPGRADED, time.time() - 100)

    deploys = timeline.read(store)

    assert [(each.starts, each.summary) for each in deploys] == [
        (1, "same code; transformers 5.26 to 5.27"),
        (1, "same code; me/a no longer loaded at the start; me/c now loaded at the start"),
        (2, "same code; me/a 1 to 2; me/b no longer loaded at the start"),
        (4, "the first deploy on record"),
    ]
    assert Report(deploys[2]).functions[0][1:3] == (20, 10)


def test_an_edited_line_stays_an_old_failure_after_a_rollback(store):
    longer = 'raise ValueError("The prompt is empty, so type at least one word.")'
    for number, (facts, source) in enumerate([(FACTS, TYPO), (EDITED, longer), (FACTS, TYPO)]):
        add_deploy(store, facts, time.time() - 900 + 200 * number, [made_call(), error_at(5, source)] * 30)

    assert [Report(each).regressions for each in timeline.read(store)] == [[], [], []]


def test_a_brief_rollback_hides_no_slowdown(store):
    deploys = [(FACTS, 1, 25), (UPGRADED, 9, 2), (FACTS, 1, 2), (UPGRADED, 9, 25)]
    for number, (facts, run_s, count) in enumerate(deploys):
        add_deploy(store, facts, time.time() - 900 + 200 * number, [made_call(run_s)] * count)

    assert kinds(Report(timeline.read(store)[0])) == ["slower"]
