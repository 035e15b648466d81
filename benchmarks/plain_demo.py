"""The demo under plain `spaces.GPU`, with no gpu_dash in its calls. It is the soak's baseline."""

import functools
import inspect
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import spaces


class Context:
    device = "cuda:0"

    def __init__(self):
        self.start_time = time.time()

    @property
    def elapsed_time(self):
        return time.time() - self.start_time


def plain_gpu(function=None, *, time_limit, **options):
    """Stand in for `zerogpu_decorator`. The reservation is the only limit, and it includes the cold start."""
    if function is None:
        return functools.partial(plain_gpu, time_limit=time_limit)

    def call(*args):
        return function(*args, Context())

    def stream(*args):
        yield from function(*args, Context())

    wrapper = stream if inspect.isgeneratorfunction(function) else call
    wrapper.__name__ = function.__name__
    return spaces.GPU(wrapper, duration=time_limit)


if __name__ == "__main__":
    manager = SimpleNamespace(
        get_device_string=lambda: Context.device, get_statistics=lambda: {"max_concurrent": None}
    )
    # The emulator has imported gpu_dash, so its names are replaced, and no manager is ever made.
    vars(sys.modules["gpu_dash"]).update(
        zerogpu_decorator=plain_gpu,
        get_gpu_manager=lambda: manager,
        stats_tab=lambda public: None,
        routes=list,
    )
    runpy.run_path(str(Path(__file__).parents[1] / "app.py"), run_name="__main__")
