"""Which argument explains time and memory, and what the calls of a failure group share."""

import json
import random
import time
from contextlib import suppress

import pytest
from support.history import call
from support.profiles import explained
from support.stats import charts, draw, words

from gpu_dash import Settings, SettingsError, zerogpu_decorator
from gpu_dash.history.rows import Batch
from gpu_dash.insights.explain import inputs


def add(manager, rows):
    """Store a call for each outcome, figures and other fields."""
    began = time.time() - 100
    made = [
        call(f"{number:016x}", outcome, at=began + number / 100, **fields)._replace(
            figures=json.dumps(figures)
        )
        for number, (outcome, figures, fields) in enumerate(rows)
    ]
    manager._engine.history.store().add(Batch(made))


@pytest.mark.everywhere
def test_every_functions_figures_are_kept_unless_the_setting_says_none(decorate, manager):
    @decorate(check=lambda prompt, width=512: 1 / width)
    def work(prompt, width=512):
        pass

    work("a secret")
    assert explained(manager).figures == {"len(prompt)": 8, "width": 512}
    assert "secret" not in repr(explained(manager))
    with suppress(ZeroDivisionError):
        work("", 0)
    assert explained(manager).figures == {"len(prompt)": 0, "width": 0}
    manager.update_settings(store_inputs="none")
    work("a secret")
    assert explained(manager).call.figures is None


def test_the_setting_is_read_as_people_write_it():
    assert [Settings(store_inputs=text).store_inputs for text in (" Failed ", "off", False, "")] == [
        "failed",
        "none",
        "none",
        "sizes",
    ]
    with pytest.raises(SettingsError, match="must be none, sizes or failed, not 'all'"):
        Settings(store_inputs="all")


def test_an_argument_that_cannot_be_measured_does_not_fail_the_call(manager):
    class Awkward(list):
        def __len__(self):
            raise RuntimeError

    manager.update_settings(store_inputs="failed")
    assert zerogpu_decorator(lambda items: 7)(Awkward()) == 7


def test_the_functions_page_plots_time_and_memory_against_the_arguments_that_explain_them(manager):
    chance = random.Random(0)
    drawn = [
        {"seed": chance.random(), "steps": chance.randint(10, 50), "<a>": chance.choice((512, 1024))}
        for _ in range(40)
    ]
    add(
        manager,
        [
            (
                "ok",
                each,
                {"run_s": each["steps"] * chance.uniform(0.09, 0.11), "peak_memory_mb": 3.0 * each["<a>"]},
            )
            for each in drawn
        ]
        + [("time_limit", {"steps": 500}, {"run_s": 30.0})],
    )
    found = charts(draw(manager, "page=functions")["page"])
    by_time = found["Run time by input"]

    assert (by_time["xUnit"], found["Peak memory by input"]["xUnit"]) == ("steps", "<a>")
    assert {series["name"]: len(series["points"]) for series in by_time["series"]} == {
        "ok": 40,
        "time limit": 1,
    }
    assert by_time["series"][1]["points"][0]["link"].endswith(f"call={40:016x}")
    assert "by input" not in draw(manager, "page=functions", token="")["page"]


def test_unrelated_arguments_seldom_seem_to_explain_anything():
    chance = random.Random(0)
    found = [
        inputs.best_explanation(
            [{"seed": chance.random(), "flag": chance.randrange(2), "same": 1} for _ in range(count)],
            [chance.random() for _ in range(count)],
        )
        for count in [10, 30, 100] * 100
    ]
    assert sum(name is not None for name in found) <= 3


@pytest.mark.parametrize(
    ("widths", "sentence"),
    [
        ([100] * 14, "All 14 had width = 100 (0 of 40 successful calls did)."),
        ([2048, 4096, 3000], "All 3 had width ≥ 2,048 (0 of 40 successful calls did)."),
        ([1, 2, 3], "All 3 had width ≤ 3 (0 of 40 successful calls did)."),
        ([100] * 150, "The latest 100 all had width = 100 (0 of 40 successful calls did)."),
        ([100] * 15, "All 15 had width = 100 (0 of 40 successful calls did)."),
        ([2000] + [4000] * 40, "All 41 had width ≥ 2,000 (0 of 40 successful calls did)."),
        ([768] + [100] * 40, None),
        ([512, 1024, 768], None),
        ([512, 1024, 768] * 20, None),
        ([100], None),
    ],
)
def test_a_failure_group_says_what_its_calls_share_and_successes_do_not(manager, widths, sentence):
    successes = [("ok", {"width": 512 + 256 * (n % 3), "steps": 28}, {}) for n in range(40)]
    add(manager, successes + [("error", {"width": width, "steps": 28}, {}) for width in widths])

    page = words(draw(manager, "page=failures")["page"])
    assert explained(manager, f"{40:016x}").shared_inputs == sentence
    assert (sentence in page if sentence else " had " not in page) and "steps" not in page
    assert "width" not in draw(manager, "page=failures", token="")["page"]


def test_a_value_that_the_failures_share_comes_before_a_bound(manager):
    successes = [("ok", {"length": n % 10, "temperature": 0.7}, {}) for n in range(40)]
    add(manager, successes + [("error", {"length": n, "temperature": 0}, {}) for n in (14, 15, 16)])
    assert explained(manager, f"{40:016x}").shared_inputs.startswith("All 3 had temperature = 0 ")
