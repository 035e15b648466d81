import pytest

from gpu_dash.core.call import TRANSITIONS, Call, State
from gpu_dash.core.call_state import CallSpec


@pytest.mark.parametrize("start", State)
@pytest.mark.parametrize("target", State)
def test_only_the_listed_transitions_are_made(start, target):
    call = Call(CallSpec("f", "normal", "cpu", 1, None), "python", lambda *_: None)
    call.state = start

    if start is State.RELEASED:
        assert not call.move_to(target) and call.released
    elif target in TRANSITIONS[start]:
        assert call.move_to(target) and call.state is target
    else:
        with pytest.raises(RuntimeError, match=f"from {start.name} to {target.name}"):
            call.move_to(target)
