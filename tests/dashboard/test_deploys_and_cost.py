"""The Deploys page, the deploys on other pages, and the cost of dedicated hardware."""

import time

import pytest
from support.deploys import FACTS, UPGRADED, add_deploy, error_at, made_call
from support.profiles import command
from support.stats import act, call_ids, charts, dashboard_for, draw, link, words

from gpu_dash import Settings, SettingsError
from gpu_dash.history import Store
from gpu_dash.history.rows import Batch, Sample, peaks_from
from gpu_dash.history.selection import Selection
from gpu_dash.insights import cost


@pytest.fixture
def store(manager):
    return manager._engine.history.store()


@pytest.fixture
def calls(store):
    """The calls of an upgrade that made `f` slower, and made it fail in a new way beside an old one."""
    now = time.time()
    add_deploy(store, FACTS, now - 7000, [made_call()] * 39 + [error_at(5)])
    add_deploy(store, FACTS, now - 5000)
    return add_deploy(
        store, UPGRADED, now - 3000, [made_call(2)] * 20 + [error_at(7)] + [error_at(9, "new()")] * 12
    )


def test_the_page_says_what_changed_what_it_did_and_how_to_undo_it(manager, calls):
    page = draw(manager, "page=deploys")["page"]

    for expected in (
        "f is slower at equal inputs: 2 s, up from 1 s.",
        "f fails in a new way (error) in 12 of its first 33 calls.",
        "1 s → 2 s worse, +100 %",
        "same code; transformers 5.26 to 5.27",
        "To undo it, in requirements.txt transformers==5.26",
        "f: new failure, f: slower",
    ):
        assert expected in words(page)
    assert link(page, "KeyError in f").endswith(f"call={calls[21].id}")
    assert call_ids(draw(manager, link(page, "2.5 % →"))["page"]) == [each.id for each in calls[:19:-1]]


def test_a_new_commit_gives_the_command_that_shows_its_edits(manager, store, capsys):
    add_deploy(store, FACTS | {"commit": "a" * 40}, time.time() - 200)
    add_deploy(store, FACTS | {"commit": "b" * 40, "file app.py": "c" * 12}, time.time() - 100)

    page = words(draw(manager, "page=deploys")["page"])

    assert "run git diff aaaaaaa bbbbbbb in a clone" in page and "code app.py edited" in page
    assert "To see the edits: git diff aaaaaaa bbbbbbb" in command(capsys, "deploys")[1]


def test_a_failure_and_its_call_lead_to_the_deploy_in_which_it_began(manager, calls, capsys):
    failures, old, new = (
        draw(manager, query)["page"]
        for query in ("page=failures", f"call={calls[20].id}", f"call={calls[-1].id}")
    )

    began = f"Began in deploy {calls[0].deploy} : same code; transformers 5.26 to 5.27."
    assert words(failures).count(began) == 1 and began in words(new)
    assert "the first deploy on record" in words(old) and f"Deploy {calls[0].deploy}" in words(old)
    assert "Look first at what changed" in words(new) and "Look first" not in words(old)
    assert "worse, +100 %" in words(draw(manager, link(failures, calls[0].deploy))["page"])
    assert f"This failure began in deploy {calls[0].deploy}" in command(capsys, "show", calls[-1].id)[1]


def test_charts_tell_deploys_from_restarts_and_the_public_learns_nothing_of_either(manager, calls):
    own, public = (charts(draw(manager, token=token)["page"])["Calls by outcome"] for token in ("sesame", ""))

    assert len(own["starts"]) == 1 and len(own["deploys"]) == 2 and own["deploys"][1][1] == calls[0].deploy
    assert public["deploys"] == [[at, ""] for at, _ in own["deploys"]]
    assert act(dashboard_for(manager), query="page=deploys", token="")["status"] == 403
    assert "transformers" not in str(draw(manager, "page=failures", token=""))


def test_too_few_calls_an_empty_history_a_wrong_link_and_markup_are_all_shown_as_such(manager, store):
    assert "No deploy is on record" in draw(manager, "page=deploys")["page"]
    add_deploy(store, FACTS, time.time() - 900, [made_call(function="<i>")] * 3)
    add_deploy(store, {"package <b>": "<u>"}, time.time() - 500, [made_call(9, function="<i>")] * 3)

    page = draw(manager, "page=deploys")["page"]

    assert "1 s → 9 s too few calls to tell" in words(page) and "none found" not in page
    assert '<span class="quiet">too few calls</span>' in page
    assert not any(tag in page for tag in ("<i>", "<u>")) and "&lt;b&gt;" in page
    assert all(
        "No stored deploy" in draw(manager, f"page=deploys&deploy={key}")["page"] for key in ("x", "x-y")
    )


def test_the_command_gives_the_same_as_text_and_as_json(calls, capsys):
    (newest, _), text = (
        command(capsys, "deploys", "--json")[1]["deploys"],
        command(capsys, "deploys", "--limit=1")[1],
    )

    assert [(each["function"], each["kind"]) for each in newest["regressions"]] == [
        ("f", "new_failure"),
        ("f", "slower"),
    ]
    assert newest["started_at"] == calls[0].started_at - 1 and "And 1 older" in text
    assert (
        "run time     1 s to 2 s: worse" in text
        and "first seen   error, KeyError, /app/app.py:9 in f" in text
    )


def test_cost_counts_each_replicas_time_and_overlapping_calls_once():
    store, began = Store(None), time.time() - 20_000
    on_gpu = {"device": "cuda:0", "loaded_mb": 9000, "peak_memory_mb": 3000}
    first = add_deploy(store, FACTS, began, until=began + 3600)
    add_deploy(store, FACTS, began + 1, until=began + 3601)
    add_deploy(store, FACTS, began + 10_000, until=began + 11_800)
    spans = [("0000000aone", 100, "ok"), ("0000000bone", 400, "error"), ("0000000atwo", 100, "ok")]
    calls = [made_call(600, outcome, id=name, started_at=began + at, **on_gpu) for name, at, outcome in spans]
    from_before_any_run = made_call(600, id="old", started_at=began - 900, **on_gpu)
    store.add(
        Batch([*first, *calls, from_before_any_run], peaks_from([Sample(began + 200, "cuda:0", 11_000, 0)]))
    )

    found = cost.estimate(store, Selection(began - 1000, time.time()), 2, True, None)

    assert (found.paid_s, found.busy_s, found.peak_mb) == pytest.approx((9000, 900 + 600, 12_000))
    assert (found.amount, found.per_1000_successes) == pytest.approx((5, 2500))
    assert cost.estimate(store, Selection(began + 5000, began + 6000), 2, True, None) is None


@pytest.mark.everywhere
def test_only_a_maintainer_of_priced_dedicated_hardware_sees_the_cost(manager, store):
    began = int(time.time()) - 9000
    add_deploy(store, FACTS, began, [made_call(1, device="cpu")] * 360, until=began + 3600)
    assert "Paid for" not in draw(manager, "page=resources")["page"]

    manager.update_settings(price_per_hour="$1.80")

    page = words(draw(manager, "page=resources")["page"])
    figures = "Paid for 1.80 1.0 h at 1.80 an hour Busy 10 % of the paid time 1,000 successful calls 5.00"
    assert (figures in page and "Estimates for the whole app" in page) != manager._engine.on_zerogpu, page
    assert "Paid for" not in draw(manager, "page=resources", token="")["page"]


@pytest.mark.parametrize("price", ["0,80", 0, -1, "free", "inf"])
def test_a_price_that_is_no_amount_is_refused(price):
    with pytest.raises(SettingsError, match="price_per_hour must be a number above 0"):
        Settings(price_per_hour=price)


def test_a_deploy_names_the_earlier_one_that_it_is_compared_with(manager, store):
    (first, *_) = add_deploy(store, FACTS, time.time() - 900, [made_call()] * 30)
    add_deploy(store, UPGRADED, time.time() - 600, [error_at(5)])
    add_deploy(store, UPGRADED | {"file app.py": "b"}, time.time() - 300, [error_at(5)] * 5)

    text = words(draw(manager, "page=deploys")["page"])

    assert f"f against {first.deploy}" in text and f"First seen after deploy {first.deploy}" in text
