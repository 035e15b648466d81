"""Which failures form one group. tests/history/test_selections.py checks the groups' figures."""

import time
from contextlib import closing
from pathlib import Path

import gradio as gr
import pytest
from support.history import EVERYTHING, call
from support.work import block_in_c, grow, unblock

from gpu_dash import MemoryLimitExceeded, TimeLimitExceeded, zerogpu_decorator
from gpu_dash.history import Store
from gpu_dash.history.kinds import group_key
from gpu_dash.history.rows import Batch
from gpu_dash.insights.failure_groups import failure_groups


def groups_of(*calls):
    with closing(Store(None)) as store:
        store.add(Batch(calls))
        return failure_groups(store, EVERYTHING)


def test_two_files_of_one_name_are_separate_groups_and_two_sources_are_not():
    frames = '  File "/app/{}/model.py", line 7, in run\n  File "/site-packages/torch/x.py", line 1, in f\n'
    calls = [
        call(number, "error", traceback=frames.format(folder), source=source)
        for number, (folder, source) in enumerate([("a", "api"), ("a", "browser"), ("b", "api")])
    ]

    assert [(group.key, group.place, group.calls) for group in groups_of(*calls)] == [
        (group_key(calls[0]), "/app/a/model.py:7 in run", 2),
        (group_key(calls[2]), "/app/b/model.py:7 in run", 1),
    ]


def test_groups_with_a_recent_call_come_first_and_then_the_most_frequent():
    old = time.time() - 86_400
    outcomes = [("busy", old), ("error", old), ("error", old), ("no_gpu", None), ("cancelled", None)]

    groups = groups_of(*(call(number, *each) for number, each in enumerate(outcomes)))

    assert [group.outcome for group in groups] == ["no_gpu", "error", "busy"]


@pytest.mark.everywhere
@pytest.mark.fake_gpu
def test_a_limit_is_placed_at_the_line_of_the_app_that_it_struck(manager, clock):
    with clock.skipping(0.2, once=Path("ready").exists), pytest.raises(TimeLimitExceeded):
        zerogpu_decorator(block_in_c, time_limit=0.2)()
    unblock()
    with pytest.raises(MemoryLimitExceeded):
        zerogpu_decorator(grow, memory_mb=100)()

    places = {
        group.outcome: group.place for group in failure_groups(manager._engine.history.store(), EVERYTHING)
    }

    assert places["time_limit"].startswith(f"{block_in_c.__code__.co_filename}:")
    assert places["time_limit"].endswith(" in block_in_c") and "support/work.py:" in places["memory_limit"]


def test_the_line_of_the_app_is_kept_above_a_deep_stack_of_library_frames(manager):
    library = {}
    exec(compile("def deep(n): return deep(n - 1) if n else 1 / 0", "/site-packages/x.py", "exec"), library)

    def generate():
        library["deep"](50)

    with pytest.raises(Exception, match="ivision"):
        zerogpu_decorator(generate)()

    (group,) = failure_groups(manager._engine.history.store(), EVERYTHING)
    assert group.place == f"{__file__}:{generate.__code__.co_firstlineno + 1} in generate"


def test_one_except_block_that_shows_every_error_does_not_merge_them(manager):
    @zerogpu_decorator
    def work(text):
        try:
            number = int(text)
            return 1 / number
        except Exception as error:
            raise gr.Error(str(error)) from error

    for text in ("a", "b", "0"):
        with pytest.raises(gr.Error):
            work(text)
    first_line = work.__wrapped__.__code__.co_firstlineno
    assert {g.place: g.calls for g in failure_groups(manager._engine.history.store(), EVERYTHING)} == {
        f"{__file__}:{first_line + 3} in work": 2,
        f"{__file__}:{first_line + 4} in work": 1,
    }
