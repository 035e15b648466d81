"""Storing made-up deploys and their calls."""

import json
import os

from gpu_dash.history.events import table as events
from gpu_dash.history.rows import Batch
from gpu_dash.insights.deploys import fingerprint

from .history import call

FACTS = {"file app.py": "aaaaaaaaaaaa", "package transformers": "5.26", "python": "3.12.1"}
UPGRADED = FACTS | {"package transformers": "5.27"}


def made_call(run_s=1.0, outcome="ok", figures=None, **fields):
    """Return a call that `add_deploy` gives its id and time."""
    stored = call("", outcome)._replace(run_s=run_s, figures=figures and json.dumps(figures))
    return stored._replace(**fields)


def error_at(line, source="x = table[key]", error_type="KeyError", **fields):
    traceback = f'  File "/app/app.py", line {line}, in f\n    {source}\n{error_type}'
    return made_call(0.1, "error", error_type=error_type, traceback=traceback, **fields)


def add_deploy(store, facts, at, calls=(), until=None):
    """Store a run that began at `at`, and its calls, a second apart. Return the calls as they are stored."""
    deploy = fingerprint.deploy_id(facts)
    stored = [
        each._replace(id=os.urandom(8).hex(), started_at=at + 1 + number, deploy=deploy)
        for number, each in enumerate(calls)
    ]
    store.add(Batch(stored, starts=[at]))
    run = events.Event(events.RUN, deploy, at, until or at + len(stored) + 1)
    events.add(store, [run, events.Event(events.FINGERPRINT, deploy, 0, at, json.dumps(facts))])
    return stored
