"""`duration="auto"` on a decorated function: what is asked, what is stored, and what outlasts a restart."""

import json
import shutil
import threading
import time

import pytest
from support.waiting import eventually

from gpu_dash import GPUResourceManager, Settings, SettingsError, zerogpu_decorator
from gpu_dash.core import environment
from gpu_dash.durations import features, fitting


def work(prompt, milliseconds=5):
    time.sleep(milliseconds / 1000)


def other_work(prompt, milliseconds=5):
    time.sleep(milliseconds / 1000 + 0)


def auto(manager, function=work, **options):
    return zerogpu_decorator(function, duration="auto", name="work", manager=manager, **options)


def last(manager):
    return manager._engine.history.store().latest_calls(1)[0]


def learner(manager):
    return manager._engine.learners()["work"]


def teach(manager, function, *more):
    for _ in range(30):
        function("a secret", *more)
    eventually(lambda: learner(manager).model)


def restarted(**settings):
    made = GPUResourceManager(enable_gpu=environment.is_emulated(), settings=Settings(**settings))
    made._engine.start()
    return made


def test_another_word_is_refused_with_the_right_one():
    with pytest.raises(SettingsError, match=r"duration .* \"auto\", not 'automatic'"):
        zerogpu_decorator(duration="automatic")


@pytest.mark.everywhere
def test_only_numbers_are_stored_and_with_store_inputs_none_only_for_an_auto_duration(manager):
    manager.update_settings(store_inputs="none")
    auto(manager)("a secret")
    assert json.loads(last(manager).figures) == {"len(prompt)": 8, "milliseconds": 5}
    assert "secret" not in repr(last(manager))

    auto(manager, lambda **options: None)(**{"a secret": 3})
    assert json.loads(last(manager).figures) == {"len(kwargs)": 1, "kwargs[0]": 3}

    zerogpu_decorator(work)("a secret")
    assert (last(manager).function, last(manager).figures) == ("work", None)


@pytest.mark.everywhere
def test_it_is_fitted_off_the_path_of_calls_and_then_predicts(manager, monkeypatch):
    threads, fit = set(), fitting.fit
    monkeypatch.setattr(
        fitting, "fit", lambda calls: threads.add(threading.current_thread().name) or fit(calls)
    )
    teach(manager, function := auto(manager))
    assert last(manager).predicted_s is None

    function("a secret", milliseconds=5)
    assert last(manager).predicted_s >= 0.005
    assert threads == {"gpu-dash-history"}


@pytest.mark.zerogpu
@pytest.mark.parametrize(("options", "default_s"), [({}, 90), ({"time_limit": 100}, 165)])
def test_it_asks_for_the_default_until_it_knows_better(manager, monkeypatch, options, default_s):
    teach(manager, function := auto(manager, **options))
    assert {record.requested_s for record in manager.recent_calls()} == {default_s}

    function("a secret")
    assert last(manager).requested_s < default_s / 4
    function("a secret", 6)
    assert last(manager).requested_s == default_s

    monkeypatch.setattr(features, "extract", lambda arguments: 1 / 0)
    function("a secret")
    assert (last(manager).outcome, last(manager).requested_s) == ("ok", default_s)


def test_a_fit_that_fails_costs_only_the_prediction(manager, monkeypatch, caplog):
    teach(manager, function := auto(manager))
    monkeypatch.setattr(fitting, "fit", lambda calls: [][0])
    function("longer than before")
    eventually(lambda: learner(manager).model is None)
    function("a secret")

    assert (last(manager).outcome, last(manager).predicted_s) == ("ok", None)
    eventually(lambda: 'duration="auto" failed: IndexError' in caplog.text)


@pytest.mark.zerogpu
def test_the_call_after_one_that_is_cut_short_asks_for_more(manager, tmp_path):
    def moody(prompt):
        time.sleep(60 * (tmp_path / "slow").exists())

    teach(manager, function := auto(manager, moody))
    (tmp_path / "slow").touch()
    with pytest.raises(Exception, match="aborted"):
        function("a secret")
    (tmp_path / "slow").unlink()
    function("a secret")

    after, cut = manager.recent_calls(2)
    assert (cut.outcome, after.outcome) == ("reservation_exceeded", "ok")
    assert after.requested_s > cut.requested_s


@pytest.mark.everywhere
def test_it_survives_a_restart_that_wipes_the_disk_and_relearns_for_new_code_or_a_new_card(
    tmp_path, monkeypatch
):
    before = restarted(archive_dir=tmp_path / "bucket")
    teach(before, function := auto(before))
    before._engine.history.close()
    shutil.rmtree(tmp_path / "home")

    after = restarted(archive_dir=tmp_path / "bucket")
    function = auto(after)
    eventually(lambda: learner(after).model)
    function("a secret")
    assert last(after).predicted_s is not None

    for changed, card in [(other_work, after._engine.gpu_model), (work, "another card")]:
        monkeypatch.setattr(type(after._engine), "gpu_model", card)
        function = auto(after, changed)
        eventually(lambda: not learner(after).is_due)
        function("a secret")
        assert last(after).predicted_s is None


@pytest.mark.everywhere
def test_with_limits_off_it_is_the_default_and_nothing_is_stored(tmp_path):
    manager = GPUResourceManager(enable_gpu=environment.is_emulated(), settings=Settings(disable=True))
    assert auto(manager)("a secret") is None
    assert not (tmp_path / "home").exists()


class SlowToSend:
    def __reduce__(self):
        time.sleep(0.3)
        return int, ()


@pytest.mark.zerogpu
def test_the_time_to_send_a_result_counts(manager):
    auto(manager, lambda: SlowToSend())()
    assert last(manager).run_s < 0.3 <= last(manager).work_s
