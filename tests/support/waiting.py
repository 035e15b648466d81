import json
import os
import time
from urllib.request import urlopen

from gpu_dash.core import environment


def eventually(condition, timeout=20):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def scheduler_state():
    with urlopen(os.environ["SPACES_ZERO_DEVICE_API_URL"] + "/state") as response:
        return json.load(response)


def everything_comes_back(manager):
    """Every slot and megabyte, and on the emulator every GPU."""
    eventually(lambda: not manager._engine.calls())
    statistics = manager.get_statistics()
    assert (statistics["active_contexts"], statistics["waiting"]) == (0, 0)
    assert statistics["total_memory_used_mb"] == 0
    assert all(manager._engine.dispatcher.reserved_mb(device) == 0 for device in ("cpu", "cuda:0"))
    if environment.is_emulated():
        eventually(lambda: scheduler_state()["held"] == 0, timeout=5)


def states(manager):
    return [call["state"] for call in manager.get_statistics()["calls"]]


def outcomes(manager):
    """Oldest first."""
    return [record.outcome for record in reversed(manager.recent_calls(1000))]
