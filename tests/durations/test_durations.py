"""What `duration="auto"` learns, on made-up calls and a virtual clock."""

import functools
import json
import math
import random
import statistics
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from support.history import call
from support.processes import python

from benchmarks import quota as simulation
from benchmarks import workloads
from gpu_dash.core import quota
from gpu_dash.durations import bounds, features, fingerprint, fitting
from gpu_dash.durations.learner import Forecast, Learner
from gpu_dash.history import Store
from gpu_dash.history.rows import Batch


def timed(arguments, run_s, outcome="ok", **fields):
    return call(0, outcome, run_s=run_s, **fields)._replace(figures=json.dumps(features.extract(arguments)))


def fitted(draw, count=200, seed=0):
    chance = random.Random(seed)
    return fitting.fit([timed(*draw(chance)) for _ in range(count)])


def powers(model):
    return {factor.name: round(factor.power, 1) for factor in model.factors if factor.power}


def image(chance):
    steps, width, height = chance.randint(10, 50), chance.randint(256, 1280), chance.randint(256, 1280)
    arguments = {"steps": steps, "width": width, "height": height, "seed": chance.randrange(2**31)}
    return arguments, (1 + steps * width * height / 4e6) * chance.lognormvariate(0, 0.02)


USUAL = {"steps": 30, "width": 800, "height": 800, "seed": 2**30}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (7, {"x": 7}),
        (True, {"x": 1}),
        (np.float32(0.5), {"x": 0.5}),
        (np.bool_(True), {"x": 1}),
        (10**400, {"x": 1e30}),
        (-math.inf, {"x": -1e30}),
        (math.nan, {}),
        (None, {}),
        (object(), {}),
        ("a secret", {"len(x)": 8}),
        ("/etc/passwd", {"len(x)": 11}),
        (b"abc", {"len(x)": 3}),
        (["ab", "cde"], {"len(x)": 2, "size(x)": 5}),
        ([{"role": "user", "content": "a secret"}] * 1000, {"len(x)": 1000, "size(x)": 12_000}),
        ({"a secret": np.zeros((4, 5))}, {"len(x)": 1, "size(x)": 20}),
        ((512, 768), {"len(x)": 2, "x[0]": 512, "x[1]": 768}),
        ({"a secret": 20, "b": "cd"}, {"len(x)": 2, "x[0]": 20, "size(x)": 2}),
        ([101, 7592, 2088, 102], {"len(x)": 4}),
        (Image.new("RGB", (30, 20)), {"pixels(x)": 600}),
        (np.zeros((3, 4, 5)), {"size(x)": 60}),
        ((8000, np.zeros((20_000, 2))), {"seconds(x)": 2.5}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_argument_becomes_figures_and_nothing_else(value, expected):
    assert json.loads(json.dumps(features.extract({"x": value}), allow_nan=False)) == expected


def test_only_an_uploaded_file_is_looked_at(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "uploads"))
    (tmp_path / "uploads").mkdir()
    for name in ("uploads/a.wav", "private"):
        (tmp_path / name).write_bytes(bytes(5000))
    sly = f"{tmp_path}/uploads/../private"

    assert features.extract({"x": f"{tmp_path}/uploads/a.wav"}) == {"bytes(x)": 5000}
    assert features.extract({"x": sly}) == {"len(x)": len(sly)}
    assert features.extract({"x": f"{tmp_path}/uploads/gone\0"}) == {}


def test_figures_are_few_however_the_arguments_nest():
    loop = []
    loop += [loop] * 50
    assert features.extract({"x": loop}) == {"len(x)": 50}
    assert len(features.extract({f"x{n}": n for n in range(500)})) == features.MAX_FEATURES


@pytest.mark.parametrize("seed", range(5))
def test_it_finds_a_product_and_ignores_a_seed(seed):
    model = fitted(image, seed=seed)

    assert powers(model) == pytest.approx({"steps": 1, "width": 1, "height": 1}, abs=0.11)
    assert model.predict_s(USUAL) == pytest.approx(5.8, rel=0.05)
    assert model.predict_s(USUAL | {"seed": 2**31 + 5}) == model.predict_s(USUAL)
    assert model.bound.margin < 1.15
    assert "plus a part in proportion to steps" in model.describe() and "seed" not in model.describe()


def test_a_flag_and_a_count_that_can_be_zero_are_learned():
    def draw(chance):
        arguments = {"upscale": chance.random() < 0.3, "images": chance.randrange(6)}
        return arguments, (1 + arguments["images"]) * (3 if arguments["upscale"] else 1)

    model = fitted(draw)
    for upscale, images, true_s in [(0, 0, 1), (1, 0, 3), (1, 5, 18)]:
        predicted_s = model.predict_s({"upscale": upscale, "images": images})
        assert true_s <= model.bound.run_s(predicted_s) <= 1.3 * true_s + 1
    assert "times as much with upscale" in model.describe()


def test_time_that_the_arguments_do_not_explain_goes_into_the_margin():
    model = fitted(lambda chance: ({"text": "x" * chance.randint(1, 99)}, chance.lognormvariate(1, 0.8)), 600)
    chance, bound_s = random.Random(9), model.bound.run_s(model.predict_s({"len(text)": 50}))

    assert powers(model) == {} and "do not explain" in model.describe()
    assert 0 < sum(chance.lognormvariate(1, 0.8) > bound_s for _ in range(20_000)) < 300


def test_calls_that_return_at_once_do_not_bend_the_fit():
    def draw(chance):
        arguments, run_s = image(chance)
        return arguments, 0.001 if chance.random() < 0.1 else run_s

    assert fitted(draw).predict_s(USUAL) == pytest.approx(5.8, rel=0.15)


@pytest.mark.parametrize("change", [{"steps": 51}, {"steps": 9}, {"seed": 2**40}, {"batch": 2}])
def test_an_input_outside_the_range_seen_gets_no_prediction(change):
    assert fitted(image).predict_s(USUAL | change) is None


def test_nor_does_a_value_that_never_varied_or_a_new_mix_of_known_ones():
    def square(chance):
        side = chance.randint(256, 2048)
        return {"width": side, "height": side, "steps": 30}, side * side / 1e6

    model = fitted(square)
    assert model.predict_s({"width": 900, "height": 900, "steps": 30}) == pytest.approx(0.81, rel=0.05)
    assert model.predict_s({"width": 900, "height": 900, "steps": 31}) is None
    assert model.predict_s({"width": 400, "height": 1900, "steps": 30}) is None


@pytest.mark.parametrize("seed", range(20))
def test_any_figures_and_times_give_a_finite_reservation(seed):
    chance = random.Random(seed)
    pools = [
        [0],
        [0, 1],
        [-1, 42, 2**63],
        [-1e30, 1e30],
        [1e-300, 5],
        [-3.5, -3.4],
        [1e30],
        [2**60, 2**60 + 256],
    ]
    pools = {f"x{n}": chance.choice(pools) for n in range(chance.randrange(8))}
    times = chance.choice([[0], [0, 1e-6], [5], [0.001, 900]])
    each = [
        {name: chance.choice(pool) for name, pool in pools.items()} for _ in range(chance.choice([30, 200]))
    ]
    with np.errstate(all="raise", under="ignore"):
        model = fitting.fit([timed(arguments, chance.choice(times)) for arguments in each])

    assert model.describe()
    for arguments in each:
        assert 0 < model.bound.reservation_s(model.predict_s(features.extract(arguments)), None) < math.inf


def test_a_call_that_was_cut_short_is_a_lower_bound_and_no_sample():
    whole = [timed({}, 4)] * 100
    early, late = [timed({}, 1, "time_limit")] * 100, [timed({}, 6, "reservation_exceeded")] * 3
    plain, with_early, with_late = (fitting.fit(whole + cut) for cut in ([], early, late))

    assert fitting.fit(whole[:29] + early + [timed({}, 1, "cancelled")] * 9) is None
    assert plain == with_early
    assert with_late.predict_s({}) == plain.predict_s({})
    assert with_late.bound.run_s(4) > 9


def test_the_reservation_covers_cold_starts_that_vary_more_than_the_run():
    chance = random.Random(0)
    starts = [chance.lognormvariate(1, 0.5) for _ in range(20_300)]
    calls = [timed({}, 0.1, cold=True, startup_s=s) for s in starts[:300]] + [
        timed({}, 0.1, cold=False)
    ] * 300
    need_s = fitting.fit(calls).bound.reservation_s(0.1, None)

    assert 0 < sum(start + 0.1 > need_s for start in starts[300:]) < 300


def test_with_no_cold_start_measured_it_allows_ten_seconds_and_never_reserves_far_past_the_time_limit():
    assert bounds.calibrate([timed({}, 1, requested_s=90)] * 30, [1] * 30).cold_start_s >= 10
    assert bounds.Bound(9, 2, 3).reservation_s(5, time_limit_s=20) == 24


def test_it_backs_off_before_any_fit_and_for_ten_calls_and_after_a_restart():
    learner, calls = Learner(), [timed({}, 4)] * 600
    learner.refit(lambda: calls)
    usual_s, cut = learner.forecast({}, None).need_s, timed({}, 5, "reservation_exceeded")

    for times in (2, 4):
        learner.note(cut, 4)
        assert learner.forecast({}, None).need_s == times * usual_s
    (restarted := Learner()).refit(lambda: [*calls[:9], cut, cut, *calls])
    assert restarted.backoff == 4
    for _ in range(10):
        learner.note(calls[0], 4)
    learner.refit(lambda: [*calls[:10], cut, cut, *calls])
    assert learner.backoff == 1


@pytest.mark.parametrize(
    ("need_s", "scale", "default_s", "duration_s"),
    [
        (9, 1.5, None, 6),
        (9.1, 1.5, None, 7),
        (4.2, 1.5, None, 4),
        (9, 1, None, 9),
        (0.1, 1.5, None, 1),
        (None, 1.5, 30, 30),
        (91, 1.5, None, None),
        (math.inf, 1.5, 30, 30),
        (91, 1.5, 200, 61),
    ],
)
def test_the_duration_allows_for_scaling_and_never_passes_the_default(need_s, scale, default_s, duration_s):
    assert Forecast("", 1, need_s).duration_s(scale, default_s) == duration_s


@pytest.mark.parametrize("name", workloads.MADE_UP)
def test_simulated_visitors_get_more_runs_and_few_are_cut(name):
    workload = workloads.MADE_UP[name]
    default, auto = (simulation.replay(workload, way(), 80) for way in (simulation.Default, simulation.Auto))

    assert auto.runs > (3 if workload.is_explained else 2.5) * default.runs
    assert auto.cut_share <= 0.01


@pytest.mark.parametrize("requested_s", [15, 45, 90])
def test_the_estimate_of_runs_a_day_agrees_with_the_quota_rule(requested_s):
    chance, counts = random.Random(0), []
    held = [chance.lognormvariate(1.4, 0.6) for _ in range(500)]
    for _ in range(500):
        balance, runs = quota.Quota(120), 0
        while balance.allows(requested_s, 0):
            balance.charge(chance.choice(held), 0)
            runs += 1
        counts.append(runs)

    assert quota.runs_a_day(120, requested_s, held) == pytest.approx(statistics.fmean(counts), rel=0.03)
    assert quota.runs_a_day(120, 121, held) == 0


SOURCE = """
def helper(x): return x * 2
def work(x):
    "Doc."
    return [helper(y) for y in x if y in {"a", "b", "c"}]
"""


def code_of(source, wrap=lambda function: function):
    exec(compile(source, "app.py", "exec"), names := {})
    return fingerprint.hash_code(wrap(names["work"]))


def test_the_code_counts_as_changed_only_when_it_or_a_helper_is():
    same = code_of(SOURCE)
    assert code_of("\n# A comment.\n" + SOURCE.replace("Doc.", "Other words.")) == same
    assert code_of(SOURCE, lambda f: functools.partial(functools.wraps(f)(lambda: None))) == same
    assert code_of(SOURCE.replace("* 2", "* 3")) != same
    assert code_of(SOURCE.replace('"c"', '"d"')) != same
    script = (
        f"from gpu_dash.durations import fingerprint\nexec({SOURCE!r})\nprint(fingerprint.hash_code(work))"
    )
    assert {python(script, PYTHONHASHSEED=seed).strip() for seed in "12"} == {same}


def test_short_and_noisy_runs_are_predicted_without_bias():
    def draw(chance):
        steps = chance.randint(10, 200)
        return {"steps": steps}, steps / 1000 * chance.lognormvariate(0, 0.3)

    assert fitted(draw, 600).predict_s({"steps": 50}) == pytest.approx(0.05, rel=0.1)


def test_a_method_and_a_cached_helper_are_part_of_the_code():
    source = """
import functools
@functools.cache
def cached(): return 1
class Model:
    def helper(self): return 2
    def run(self): return self.helper() + cached()
work = Model().run
"""
    assert len({code_of(source.replace(old, "7")) for old in ("1", "2", "nothing")}) == 3


def test_one_slow_call_is_passed_over_and_a_second_is_not():
    usual, slow = [timed({}, 4 + n / 100) for n in range(40)], timed({}, 60)
    once, twice = (fitting.fit(usual + [slow] * count) for count in (1, 2))
    assert once.bound.run_s(once.predict_s({})) < 6 and twice.bound.run_s(twice.predict_s({})) > 60


def test_an_app_that_stays_warm_keeps_its_measure_of_a_cold_start():
    cold = [call("cold", at=1, run_s=1, cold=True, startup_s=2)]
    with closing(Store(None)) as store:
        store.add(Batch(cold + [call(n, at=2 + n, run_s=1, cold=False) for n in range(50)]))
        assert [c.id for c in store.latest_runs("f", None, 2)] == ["49", "48", "cold"]
