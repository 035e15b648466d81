"""Made-up calls for filling a store: seeded, with five unlike functions and a daily rhythm."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator

from gpu_dash.history import Sample, Store, StoredCall
from gpu_dash.history.rows import DAY_S, Batch, peaks_from

_FUNCTIONS = {"generate": (6, 0.35, 3000), "chat": (3, 0.8, 900), "upscale": (11, 0.3, 5200)}
_FUNCTIONS |= {"transcribe": (1.5, 0.6, 600), "caption": (0.4, 0.25, 300)}
"""The median seconds, their spread, and the usual MB."""
_OUTCOMES = {"ok": 900, "quota_exceeded": 40, "cancelled": 20, "error": 15, "time_limit": 8, "rejected": 8}
_OUTCOMES |= {"memory_limit": 4, "no_gpu": 3, "worker_died": 2}
_NEVER_RAN = ("quota_exceeded", "rejected", "no_gpu")


def calls(count: int, since: float, until: float, seed: int = 0) -> Iterator[StoredCall]:
    """Oldest first."""
    chance = random.Random(seed)
    for number in range(count):
        even = since + (until - since) * (number + chance.random()) / count
        at = even + min(8000, (until - since) / 20) * math.sin(even * math.tau / DAY_S) * (
            until - since > DAY_S
        )
        yield call(f"{seed:04x}{number:012x}", min(until, max(since, at)), chance)


def call(call_id: str, at: float, chance: random.Random) -> StoredCall:
    (function,) = chance.choices(list(_FUNCTIONS), (8, 6, 2, 3, 1))
    (outcome,) = chance.choices(list(_OUTCOMES), list(_OUTCOMES.values()))
    median_s, spread, usual_mb = _FUNCTIONS[function]
    ran, cold, raised = outcome not in _NEVER_RAN, chance.random() < 0.2, outcome in ("error", "rejected")
    run_s = 60.0 if outcome == "time_limit" else min(59, chance.lognormvariate(math.log(median_s), spread))
    wait_s, startup_s = chance.expovariate(2), chance.uniform(1.5, 3) * cold
    line = chance.choice((41, 58)) if raised else 0
    frames = f'  File "/app/app.py", line {line}, in {function}\n    result = model(**inputs)\nValueError'
    return StoredCall(
        id=call_id,
        function=function,
        outcome=outcome,
        priority="normal",
        device="cuda:0" if ran else None,
        size="large",
        started_at=at,
        wait_s=wait_s,
        startup_s=startup_s if ran else None,
        run_s=run_s if ran else None,
        first_output_s=wait_s + startup_s + run_s if outcome == "ok" else None,
        cold=cold if ran else None,
        requested_s=45,
        peak_memory_mb=usual_mb * chance.uniform(0.8, 1.1) if ran else None,
        memory_shared=False,
        fallback_reason=None,
        source=chance.choices(("browser", "api"), (4, 1))[0],
        error_type=None if outcome == "ok" else "ValueError" if raised else "Error",
        error=None,
        traceback=frames if raised else None,
        time_limit_s=60.0,
        memory_limit_mb=1024.0 * math.ceil(usual_mb * 1.2 / 1024),
        setup="0123456789",
        duration_kind="fixed",
        duration_scale=1.5,
        queue_size=32,
    )


def fill(store: Store, count: int, since: float, until: float, seed: int = 0) -> None:
    """With a sample of each device every ten minutes, and a restart every nine days."""
    made, chance = calls(count, since, until, seed), random.Random(seed)
    while batch := [call for _, call in zip(range(5000), made, strict=False)]:
        store.add(Batch(batch))
    samples = [
        Sample(at, device, usual_mb * chance.uniform(0.9, 1.1), 0)
        for at in range(int(since), int(until), 600)
        for device, usual_mb in (("cuda:0", 12_000), ("cpu", 5000))
    ]
    store.add(Batch((), peaks_from(samples), [float(at) for at in range(int(since), int(until), 9 * DAY_S)]))
