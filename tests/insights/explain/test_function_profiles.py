"""A function's merged profile, its slow calls against typical ones, and the advice that profiles give."""

import time

import pytest
from support.history import ON_ZEROGPU, call
from support.profiles import profile_row
from support.stats import draw, link, words

from gpu_dash import Settings
from gpu_dash.core.profile import Frame, Phase, Profile, Stack
from gpu_dash.history.details import table
from gpu_dash.history.rows import Batch
from gpu_dash.insights import advice

MODEL = Frame("/app/app.py", 400, "f", "frames = pipe(prompt)")
EXTRA = Frame("/app/app.py", 412, "f", "export(frames, '<b>.mp4')")


def add(store, extras_s, phase=None, ago_s=100):
    """Store calls that spend 6.9 s in the model, and then these seconds on another line."""
    for number, extra_s in enumerate(extras_s):
        made = call(f"{ago_s:08x}{number:08x}", at=time.time() - ago_s + number / 100, run_s=6.9 + extra_s)
        stacks = [Stack((0,), None, 6.9), Stack((1,), phase, extra_s)]
        phases = {phase: Phase(extra_s, [(6.9, made.run_s)], True)} if phase and extra_s else {}
        store.add(Batch([made._replace(device="cuda:0", source="browser", **ON_ZEROGPU)]))
        table.add(store, [profile_row(made, Profile([MODEL, EXTRA], stacks, 100, made.run_s, phases=phases))])


@pytest.fixture
def store(manager):
    return manager._engine.history.store()


def advice_for(store):
    found = advice.report(store, advice.App(Settings(), is_durable=True)).advice
    return [item for item in found if item.kind in ("loading", "writing", "freeing")]


def test_the_page_merges_the_selected_calls_and_finds_the_line_that_makes_a_call_slow(manager, store):
    add(store, [1.1] * 9 + [21.1], "writing video")
    add(store, [500], ago_s=7200)

    page = draw(manager, "page=functions&function=f&range=1h")["page"]
    text = words(page)

    assert "app.py:400 frames = pipe(prompt) 6.9 s 69 %" in text and "writing video 3.1 s 31 %" in text
    assert "The whole run 8 s 28 s +20 s app.py:412 export(frames, '<b>.mp4') 1.1 s 21.1 s +20 s" in text
    assert "<b>.mp4" not in page and "lean that way" not in text
    assert link(page, "Open the slowest").endswith(f"call={100:08x}{9:08x}")
    assert "app.py" not in draw(manager, "page=functions&function=f", token="")["page"]


def test_the_page_says_when_its_profiles_lean_toward_slow_calls(manager, store):
    add(store, [1], ago_s=500)
    store.add(Batch([call(number, function="other") for number in range(table.LATEST_CALLS)]))
    assert "lean that way" in words(draw(manager, "page=functions&function=f")["page"])


def test_writing_video_gets_advice_with_its_line_its_share_and_the_runs_to_gain(store):
    add(store, [3.1] * 6, "writing video")
    (item,) = advice_for(store)

    assert item.kind == "writing" and item.evidence.startswith(
        "app.py:412 encodes video for 31 % of the run time"
    )
    # With 15 s reserved, 105 s of the 120 can be used up: in calls of 10 s, or else of 6.9 s.
    assert item.runs_a_day["anonymous"] == pytest.approx((105 / 10 + 0.5, 105 / 6.9 + 0.5))
    assert "An anonymous visitor would get 4.7 more runs a day." in item.effect


@pytest.mark.parametrize(
    ("phase", "extras_s", "kinds"),
    [
        ("loading weights", [3] * 6, ["loading"]),
        ("downloading", [3, 0, 3, 0, 0, 3], ["loading"]),
        ("loading weights", [30] + [0] * 9, []),
        ("freeing memory", [0.5] * 6, ["freeing"]),
        ("freeing memory", [0.1] * 6, []),
        ("writing images", [0.2] * 6, []),
        ("writing images", [3] * 4, []),
        ("VAE", [9] * 6, []),
    ],
)
def test_only_repeated_work_that_costs_real_time_gets_advice(store, phase, extras_s, kinds):
    add(store, extras_s, phase)
    assert [item.kind for item in advice_for(store)] == kinds
