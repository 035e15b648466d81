from gpu_dash.core.clock import DAY_S
from gpu_dash.core.quota import Quota


def test_quota_is_charged_for_time_held_and_renews_a_day_after_its_first_use():
    quota = Quota(120)
    quota.charge(5, now=1000)
    quota.charge(20, now=2000)

    assert (quota.left_s(2000), quota.renews_in_s(2000)) == (95, DAY_S - 1000)
    assert quota.left_s(1000 + DAY_S) == 120
