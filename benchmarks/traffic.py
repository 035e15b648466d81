"""Made-up calls for filling a store: seeded, with five unlike functions, a daily rhythm and many visitors."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import json
import math
import random
import zlib
from collections.abc import Iterator

from gpu_dash.core.clock import DAY_S
from gpu_dash.core.profile import Frame, Phase, Profile, Stack
from gpu_dash.history import Sample, Store, StoredCall
from gpu_dash.history.details import table
from gpu_dash.history.events import table as events
from gpu_dash.history.rows import Batch, peaks_from
from gpu_dash.insights.deploys import fingerprint

_FUNCTIONS = {"generate": (6, 0.35, 3000), "chat": (3, 0.8, 900), "upscale": (11, 0.3, 5200)}
_FUNCTIONS |= {"transcribe": (1.5, 0.6, 600), "caption": (0.4, 0.25, 300)}
"""The median seconds, their spread, and the usual MB."""
_OUTCOMES = {"ok": 900, "quota_exceeded": 34, "cancelled": 20, "error": 15, "time_limit": 8, "rejected": 8}
_OUTCOMES |= {"queue_full": 6, "memory_limit": 4, "no_gpu": 3, "worker_died": 2}
_NEVER_RAN = ("quota_exceeded", "rejected", "no_gpu", "queue_full")
_ERRORS = {
    "error": ("ValueError", "Expected an image of 512 x 512 pixels, but got {number} x 512."),
    "rejected": ("ValueError", "The prompt has {number} words, which is too many."),
    "quota_exceeded": ("Error", "You have exceeded your GPU quota (45s requested vs. {number}s left)."),
    "cancelled": ("CallCancelled", "{function} was cancelled: the visitor pressed Stop."),
    "time_limit": ("TimeLimitExceeded", "{function} ran past its 60 s time limit and was stopped."),
    "memory_limit": ("MemoryLimitExceeded", "{function} went over its memory limit and was stopped."),
    "queue_full": (None, "Gradio's queue was full."),
    "no_gpu": ("Error", "No GPU was available after 60s."),
    "worker_died": ("WorkerDied", "The worker of {function} was killed by SIGSEGV."),
}
"""The type and the message of each failure."""
_LINES = {"error": (41, 58), "rejected": (41, 58), "time_limit": (44, 63), "memory_limit": (44,)}
_CALLS_PER_VISITOR = 6
_HEAVY_VISITORS, _HEAVY_SHARE = 4, 0.15


def calls(
    count: int, since: float, until: float, seed: int = 0, error_text: bool = False
) -> Iterator[StoredCall]:
    """Yield calls, oldest first. With `error_text`, failures have messages, as under `store_error_text`."""
    chance = random.Random(seed)
    process = _hash("process", seed)
    swing_s = min(8000, (until - since) / 20) if until - since > DAY_S else 0
    first, last = (at + swing_s * math.sin(at * math.tau / DAY_S) for at in (since, until))
    for number in range(count):
        even = since + (until - since) * (number + chance.random()) / count
        at = even + swing_s * math.sin(even * math.tau / DAY_S)
        at = since + (at - first) * (until - since) / ((last - first) or 1)
        call_id = f"{(int(process[8:], 16) * 0xFFFF + number) % 2**32:08x}{process[:8]}"
        # A few visitors call all day. Each of the others makes a few calls, close together.
        person = number // _CALLS_PER_VISITOR + chance.randrange(4)
        if chance.random() < _HEAVY_SHARE:
            person = -1 - int(_HEAVY_VISITORS * chance.random() ** 2)
        yield call(call_id, at, chance, error_text)._replace(visitor=_hash(seed, at // DAY_S, person))


def _hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def call(call_id: str, at: float, chance: random.Random, error_text: bool = False) -> StoredCall:
    (function,) = chance.choices(list(_FUNCTIONS), (8, 6, 2, 3, 1))
    (outcome,) = chance.choices(list(_OUTCOMES), list(_OUTCOMES.values()))
    (source,) = chance.choices(("browser", "api"), (4, 1))
    error_type, message = _ERRORS.get(outcome, (None, ""))
    message = message.format(function=function, number=chance.randrange(2000))
    made = StoredCall(
        id=call_id,
        function=function,
        outcome=outcome,
        priority="normal",
        started_at=at,
        source=source,
        error_type=error_type,
        error=message if error_text and message else None,
        queue_size=32,
    )
    if outcome == "queue_full":
        return made._replace(repeats=chance.randrange(1, 9) if chance.random() < 0.1 else None)
    median_s, spread, usual_mb = _FUNCTIONS[function]
    ran, cold = outcome not in _NEVER_RAN, chance.random() < 0.2
    run_s = 60.0 if outcome == "time_limit" else min(59, chance.lognormvariate(math.log(median_s), spread))
    wait_s, startup_s = chance.expovariate(2), chance.uniform(1.5, 3) * cold
    is_queued = chance.random() < 0.3 - 0.2 * math.cos(at * math.tau / DAY_S)
    made = made._replace(
        device="cuda:0" if ran else None,
        size="large",
        queue_s=chance.expovariate(1 / 6) if is_queued else chance.uniform(0.002, 0.05),
        wait_s=wait_s,
        startup_s=startup_s if ran else None,
        run_s=run_s if ran else None,
        first_output_s=wait_s + startup_s + run_s if outcome == "ok" else None,
        cold=cold if ran else None,
        requested_s=45,
        peak_memory_mb=usual_mb * chance.uniform(0.8, 1.1) if ran else None,
        traceback=_traceback(function, outcome, chance),
        time_limit_s=60.0,
        memory_limit_mb=1024.0 * math.ceil(usual_mb * 1.2 / 1024),
        setup="0123456789",
        duration_kind="fixed",
        duration_scale=1.5,
    )
    # The arguments are made to explain the time and the memory.
    steps, width = round(28 * run_s / median_s), 64 * round((made.peak_memory_mb or usual_mb) / usual_mb * 16)
    return made._replace(figures=f'{{"len(prompt)":{int(at) % 300},"steps":{steps},"width":{width}}}')


def profile(made: StoredCall) -> Profile:
    """Return a profile about as large as a real model's, with 60 stacks."""
    run_s = made.run_s or 0
    lines = [Frame("/app/app.py", 44, made.function, "result = model(**inputs)")]
    lines.append(Frame("/app/app.py", 58, made.function, "result.save(path)"))
    layers = [Frame(f"models.layers.kind_{n}", 0, f"Layer{n}.forward") for n in range(60)]
    stacks = [Stack((0, 2, 3 + n % 2, 5 + n % 7, 3 + n), "denoising", run_s * 0.8 / 59) for n in range(59)]
    return Profile(
        lines + layers,
        [*stacks, Stack((1,), "writing images", run_s * 0.2)],
        samples=round(20 * run_s) + 1,
        sampled_s=run_s,
        last_line=lines[1],
        phases={
            "denoising": Phase(0.8 * run_s, [(0, 0.8 * run_s)], True),
            "writing images": Phase(0.2 * run_s, [(0.8 * run_s, run_s)], True),
        },
        curve=[(run_s * n / 40, (made.peak_memory_mb or 0) * (0.6 + n / 100)) for n in range(41)],
    )


def _traceback(function: str, outcome: str, chance: random.Random) -> str | None:
    if outcome not in _LINES:
        return None
    line = chance.choice(_LINES[outcome])
    frames = f'  File "/app/app.py", line {line}, in {function}\n    result = model(**inputs)'
    return frames if outcome.endswith("_limit") else f"{frames}\nValueError"


def fill(
    store: Store, count: int, since: float, until: float, seed: int = 0, error_text: bool = False
) -> None:
    """Add calls, the latest ones' profiles, device readings every ten minutes, and a start every 9 days.

    Every other start is a deploy.
    """
    starts = [float(at) for at in range(int(since), int(until), 9 * DAY_S)]
    deploys = _add_deploys(store, starts, until)
    made, chance = calls(count, since, until, seed, error_text), random.Random(seed)
    made = (call._replace(deploy=deploys[bisect.bisect(starts, call.started_at) - 1]) for call in made)
    while batch := [call for _, call in zip(range(5000), made, strict=False)]:
        store.add(Batch(batch))
    rows = [
        table.Row(
            c.id, c.function, c.outcome, c.started_at, c.run_s, None, zlib.compress(profile(c).to_json())
        )
        for c in store.latest_handled_calls(table.LATEST_CALLS)
        if c.run_s
    ]
    table.add(store, rows)
    samples = [
        Sample(at, device, usual_mb * chance.uniform(0.9, 1.1), 0)
        for at in range(int(since), int(until), 600)
        for device, usual_mb in (("cuda:0", 12_000), ("cpu", 5000))
    ]
    store.add(Batch((), peaks_from(samples), starts))


def _add_deploys(store: Store, starts: list[float], until: float) -> list[str]:
    """Store a run for each start, and return the id of each run's deploy."""
    deploys = []
    for number, (at, ended_at) in enumerate(itertools.pairwise([*starts, until])):
        facts = {f"package lib{n}": "1.0" for n in range(150)} | {"package transformers": f"5.{number // 2}"}
        deploys.append(deploy := fingerprint.deploy_id(facts))
        run = events.Event(events.RUN, deploy, at, ended_at)
        events.add(store, [run, events.Event(events.FINGERPRINT, deploy, 0, at, json.dumps(facts))])
    return deploys
