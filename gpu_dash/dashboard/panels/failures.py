"""The panel of failures, grouped by cause and line of code, with what to try for each."""

from __future__ import annotations

from html import escape

from ...core.failures import subtype_of
from ...core.records import CAUSED_BY_VISITOR, Outcome
from ...history import StoredCall
from ...insights.summaries import FailureGroup
from .. import markup

_SHOWN_UNFOLDED = 6
_MAX_FAULTS = 20
_MAX_REFUSALS = 5
_MAX_TRACEBACK_CHARS = 3000

TO_TRY: dict[str, str] = {
    "error": "Read the traceback. If it is bad input, move the test to check=, where it costs no quota.",
    "rejected": "Nothing: check= turned the input away before any GPU was asked for.",
    "time_limit": "Raise time_limit, or bound the input. The traceback shows where the last one was stopped.",
    "memory_limit": "Load weights at module level, use torch.inference_mode(), or raise memory_mb.",
    "out_of_memory": 'Use smaller batches, half precision or size="xlarge". Set memory_mb too.',
    "busy": "Look for a call that will not end. Raise GPU_DASH_MAX_CONCURRENT, or lower memory_mb.",
    "quota_exceeded": "Lower duration towards the time really held, or give the function a fallback=.",
    "illegal_duration": "Lower duration, or the time_limit from which it is derived.",
    "no_gpu": "ZeroGPU had none free. A fallback= can serve the visitor on the CPU.",
    "reservation_exceeded": "Raise duration. It has to cover the cold start too.",
    "unpicklable": "Pass and return plain values, and call .cpu() on tensors.",
    "worker_died": "Suspect native code, or too much RAM. Off ZeroGPU, isolate=True names the signal.",
    "platform_error": "ZeroGPU failed before the function began. A fallback= can serve the visitor anyway.",
    "queue_full": "Raise max_size in demo.queue(), or the event's concurrency_limit.",
}
_FOR_AN_UNKNOWN_OUTCOME = "A newer gpu_dash recorded this outcome. Upgrade to see what it means."
_FOR_THE_CONTAINER = (
    "The whole app was running out of RAM. Lower GPU_DASH_MAX_CONCURRENT, or keep less in RAM."
)


def panel(groups: list[FailureGroup], latest: dict[str, StoredCall], maintainer: bool) -> str:
    if not groups:
        return markup.empty("No failures in this range. They are grouped here by cause and place.")
    if not maintainer:
        groups = _without_details(groups)
    rows = [_group(group, latest.get(group.last_id)) for group in listed(groups)]
    if (unlisted := len(groups) - len(rows)) > 0:
        rows.append(f'<p class="gd-note">And {unlisted:,} rarer. Choose a function to see its own.</p>')
    if len(rows) > _SHOWN_UNFOLDED + 1:
        more = f"<summary>{len(groups) - _SHOWN_UNFOLDED:,} more</summary>{''.join(rows[_SHOWN_UNFOLDED:])}"
        rows[_SHOWN_UNFOLDED:] = [f'<details class="gd-more">{more}</details>']
    return "".join(rows)


def listed(groups: list[FailureGroup]) -> list[FailureGroup]:
    """Return the groups to show: the app's own top failures, then the top ones that visitors caused."""
    faults = [group for group in groups if group.outcome not in CAUSED_BY_VISITOR]
    return (
        faults[:_MAX_FAULTS]
        + [group for group in groups if group.outcome in CAUSED_BY_VISITOR][:_MAX_REFUSALS]
    )


def _without_details(groups: list[FailureGroup]) -> list[FailureGroup]:
    """Merge the groups by function and outcome, so that no error type or line of code is shown."""
    merged: dict[tuple[str, Outcome], FailureGroup] = {}
    for group in groups:
        key = group.function, group.outcome
        other = merged.get(key, FailureGroup(*key, "", "", 0, 0, ""))
        merged[key] = other._replace(
            calls=other.calls + group.calls, last_at=max(other.last_at, group.last_at)
        )
    return list(merged.values())


def _group(group: FailureGroup, last: StoredCall | None) -> str:
    subtype = subtype_of(group.error_type)
    kind = group.error_type if group.outcome in ("error", "rejected") or subtype else ""
    where = " at ".join(filter(None, [kind, group.place]))
    advice = TO_TRY.get(group.outcome, _FOR_AN_UNKNOWN_OUTCOME)
    if subtype == "container":
        advice = _FOR_THE_CONTAINER
    details = f"<p><b>What to try.</b> {escape(advice)}</p>"
    if last is not None and last.error:
        details += f'<p class="gd-message">{escape(last.error)}</p>'
    if last is not None and last.traceback:
        details += f"<pre>{escape(last.traceback[-_MAX_TRACEBACK_CHARS:])}</pre>"
    return (
        f'<details class="gd-failure" data-key="{escape(repr(group[:4]))}"><summary><b>{group.calls:,}</b>'
        f"<span>{markup.outcome(group.outcome)}</span>{markup.name(group.function)}"
        f'<span class="gd-place">{escape(where)}</span><small>last {markup.ago(group.last_at)}</small>'
        f"</summary>{details}</details>"
    )
