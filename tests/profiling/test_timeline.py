"""The phases that an app names, and the curve of a call's memory."""

from contextlib import suppress

import pytest
from support.clock import CLOCK
from support.profiles import explained

from gpu_dash.core.profile import Profile
from gpu_dash.profiling import timeline

everywhere = pytest.mark.everywhere


@everywhere
def test_the_apps_phases_are_exact_and_may_nest_and_repeat(decorate, manager):
    @decorate
    def work(gpu_context):
        for _ in range(2):
            with gpu_context.phase("outer"), gpu_context.phase("outer"):
                CLOCK.jump(1)
                with suppress(ValueError), gpu_context.phase("inner"):
                    CLOCK.jump(0.25)
                    raise ValueError
            CLOCK.jump(5)

    work()
    found = explained(manager)
    assert found.phases == pytest.approx({"outer": 2.5, "inner": 0.5})
    assert found.profile.phases["inner"].spans == [(1, 1.25), (7.25, 7.5)]


def test_the_curve_does_not_fall_before_the_memory_was_seen_to_be_freed():
    curve = timeline.MemoryCurve(profile := Profile())
    for at_s, used_mb in [(0.1, 300), (0.2, 100), (0.3, 100), (0.4, 200), (0.5, 0), (0.5, 0), (0.5, 0)]:
        curve.add(at_s, used_mb, 300)
    assert profile.curve == [(0.1, 300), (0.2, 300), (0.3, 100), (0.4, 200), (0.5, 200)]
