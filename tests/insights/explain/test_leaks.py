"""What the call's page and the advice say once a leak has filled the GPU."""

import time

import pytest
from support.history import ON_ZEROGPU, call
from support.profiles import profile_row
from support.stats import charts, draw, words

from gpu_dash import Settings
from gpu_dash.core.profile import Frame, Holder, Profile, Vram
from gpu_dash.history.details import table
from gpu_dash.history.rows import Batch
from gpu_dash.insights import advice

HOLDERS = [
    Holder(Frame("/app/app.py", 9, "f", "cache[key] = load()"), 5000, 5000, 1),
    Holder(Frame("/app/app.py", 12, "f", "gallery.append(latents)"), 2100, 2100, 6),
    Holder(Frame("/app/app.py", 11, "f", "embeddings = encode(prompt)"), 120, 0, 0),
]
PROFILE = Profile(curve=[(0.1, 60), (0.3, 120)], vram=Vram(0.3, True, 120, HOLDERS, 350, 0))
LEAK = "app.py:12 allocated 2,100 MB that 6 calls have left: gallery.append(latents)"


def add(manager, causes):
    """Store a call that ran out of memory for each cause, or that succeeded for `None`. Return the store."""
    store = manager._engine.history.store()
    for number, cause in enumerate(causes):
        outcome = "out_of_memory" if cause else "ok"
        made = call(f"{number:016x}", outcome, at=time.time() - 500 + number, run_s=0.3)
        store.add(Batch([made._replace(device="cuda:0", source="browser", cause=cause, **ON_ZEROGPU)]))
        table.add(store, [profile_row(made, PROFILE)])
    return store


@pytest.mark.parametrize("cause", ["memory_leak", "oversized_input"])
def test_the_cure_names_the_line_only_if_the_leak_is_the_cause(manager, cause):
    add(manager, [cause])
    page = words(draw(manager, f"call={0:016x}")["page"])
    assert (LEAK in page) == (cause == "memory_leak")
    assert "5,000 MB by 1 call " in page and "2,100 MB by 6 calls" in page


def test_the_curve_marks_the_allocation_that_failed(manager):
    add(manager, ["memory_leak"])
    chart = charts(draw(manager, f"call={0:016x}")["page"])["Memory over the run"]
    assert {each["name"]: [(p["x"], p["y"]) for p in each["points"]] for each in chart["series"]} == {
        "memory": [(0, 0), (0.1, 60), (0.3, 120)],
        "failed allocation": [(0.3, 470)],
    }


@pytest.mark.parametrize(
    ("causes", "kinds"),
    [
        ([None] * 6 + ["memory_leak"], ["leak"]),
        ([None] * 6 + ["memory_leak"] * 40, ["leak"]),
        ([None] * 6 + ["oversized_input"] * 40, ["size"]),
        (["memory_leak"] + [None] * 100, []),
    ],
)
def test_the_advice_names_the_leak_at_once_and_not_a_larger_gpu(manager, causes, kinds):
    report = advice.report(add(manager, causes), advice.App(Settings(), is_durable=True))
    found = [item for item in report.advice if item.kind in ("leak", "size")]
    assert [item.kind for item in found] == kinds
    assert all(item.evidence.endswith(LEAK) for item in found if item.kind == "leak")
