"""Spending an exact time on a line of a profiled call, and reading the call's explanation back."""

import json
import sys
import time
import zlib

from gpu_dash import cli
from gpu_dash.compat import output_streams
from gpu_dash.dashboard.sources import RunningApp
from gpu_dash.history.details import table

from .clock import CLOCK

current_profiler = output_streams.listener.get


def _as_library(function):
    """Make a function count as a library's, so that its time goes to the line that calls it."""
    function.__code__ = function.__code__.replace(co_filename="/site-packages/slow.py")
    return function


@_as_library
def spend(seconds, profiler=None, threads=1):
    """Let this much time pass on the stopped clock, between two samples. A worker has then shared them."""
    profiler, give_up_at = profiler or current_profiler(), time.monotonic() + 30
    while len(profiler.threads.working_stacks()) != threads:  # Any others must be waiting by now.
        assert time.monotonic() < give_up_at, "another thread is still at work"
        time.sleep(0.002)
    for jump_s in (0.004, seconds - 0.004):
        CLOCK.jump(jump_s)
        wanted = 2 + (profiler._profile.samples if profiler._profile else 0)
        while not (profiler._profile and profiler._profile.samples >= wanted):
            assert time.monotonic() < give_up_at, "the call was not sampled"
            time.sleep(0.002)
    with profiler._lock:
        profiler._share(profiler._profile)


def explained(manager, call_id=None):
    """Return the explanation of a call, or of the latest."""
    source = RunningApp(manager._engine)
    store = source.store()
    (call,) = store.calls_by_id([call_id or manager.recent_calls(1)[0].id])
    return source.explain(store, source.messages().restore(call))


def seconds_by_source(found):
    """Return the seconds of each line that took over 0.1 s, to a tenth, by the line's text."""
    return {line.frame.source: round(line.seconds, 1) for line in found.lines if line.seconds > 0.1}


def rounded_phases(found):
    return {name: round(seconds, 1) for name, seconds in found.phases.items() if seconds > 0.1}


def profiled_ids(store):
    return {call_id for (call_id,) in store.query("SELECT id FROM profiles")}


def profile_row(call, profile=None, output=None):
    data = profile and zlib.compress(profile.to_json())
    return table.Row(call.id, call.function, call.outcome, call.started_at, call.run_s, output, data)


def command(capsys, *words):
    """Run `gpu-dash` in this process. Return its exit status and all that it printed, as JSON with --json."""
    capsys.readouterr()
    try:
        status = cli.main(words)
    except SystemExit as stop:
        status = stop.code
    sys.stdout.flush()
    printed = capsys.readouterr()
    return status, json.loads(printed.out) if "--json" in words and printed.out else printed.out + printed.err
