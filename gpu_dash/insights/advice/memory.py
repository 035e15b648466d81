"""Advice on memory: the size of the GPU, `memory_mb`, and memory leaks."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator

from ...core.failures import subtype_of
from ...devices.cuda_meter import ALLOWANCE_MB
from ...durations.bounds import MIN_CALLS
from ..explain.leaks import describe_leak
from .evidence import Usage
from .items import Advice

_USABLE_SHARE = 0.85
"""The fraction of a GPU's memory that tensors can use. CUDA's context and fragmentation take the rest."""
_NEARLY_FULL = 0.9
_HEADROOM = 1.5
_FAR_ABOVE = 3
_MIN_SAVING_MB = 256
_LEAK_CALLS = 100
_LEAK_MB = 0.5
_LEAK_TOTAL_MB = 32
_LEAK_FIXES = "If autograd's graph is what leaks, this line fixes it. A cache needs a size limit."
_WHERE_TO_LOOK = "Look for a list, dict or cache outside the function that it adds to."


def advise(usage: Usage) -> Iterator[Advice]:
    if (leak := _leak_that_filled_the_gpu(usage)) is not None:
        yield leak  # A larger GPU or a higher cap would only put off the failure.
    elif usage.has_enough_runs:
        yield from filter(None, [_size(usage), _cap(usage), _leak(usage)])


def _is_often(count: int, usage: Usage) -> bool:
    return count >= max(2, 0.01 * len(usage.runs))


def _size(usage: Usage) -> Advice | None:
    measured = [call for call in usage.runs if call.total_mb and call.peak_memory_mb is not None]
    used_mb = max(((call.loaded_mb or 0) + (call.peak_memory_mb or 0) for call in measured), default=0)
    total_mb = min((call.total_mb or 0 for call in measured), default=0)
    ran_out = sum(call.outcome == "out_of_memory" for call in usage.runs)
    evidence = f"Its weights and its highest peak come to {used_mb:,.0f} MB"
    if usage.plan.size == "xlarge":
        was_stopped = usage.has_run_out_of_memory or any(
            call.outcome == "memory_limit" for call in usage.runs
        )
        if was_stopped or len(measured) < MIN_CALLS or used_mb > _USABLE_SHARE * total_mb / 2:
            return None
        evidence += f" over {len(measured):,} calls, and large has about {total_mb / 2:,.0f} MB."
        effect = "Each second would cost half the quota: up to twice the runs. Large has half the compute "
        effect += "too, so compute-bound work gains less, and may need a longer duration."
        return Advice("size", usage.name, "It would fit the smaller GPU", evidence, 'size="large"', effect)
    if usage.plan.size != "large":
        return None
    if _is_often(ran_out, usage):
        evidence = f"{ran_out:,} of its last {len(usage.runs):,} calls ran out of the GPU's memory."
    elif total_mb and used_mb > _NEARLY_FULL * total_mb:
        evidence += f", of the {total_mb:,.0f} MB that large has."
    else:
        return None
    effect = "It would have twice the memory. Each second would cost twice the quota: down to half the runs."
    return Advice("size", usage.name, "It needs the larger GPU", evidence, 'size="xlarge"', effect)


def _cap(usage: Usage) -> Advice | None:
    is_emulated = usage.plan.size is not None and not any(call.total_mb for call in usage.runs)
    if (cap_mb := usage.memory_mb) is None or is_emulated:  # The emulator measures RAM, or a local GPU.
        return None
    # The peak of a call that overlapped another, or was stopped, is only a lower bound.
    alone = [call for call in usage.runs if call.outcome == "ok" and not call.memory_shared]
    peaks = [call.peak_memory_mb for call in alone if call.peak_memory_mb is not None]
    peak_mb = max((call.peak_memory_mb or 0 for call in usage.runs if call.outcome == "ok"), default=0)
    # A failure subtype means that the container's RAM limit or the memory budget stopped the call, not the
    # function's `memory_mb`.
    stops = [c for c in usage.runs if c.outcome == "memory_limit" and not subtype_of(c.error_type or "")]
    stopped = sum((call.memory_limit_mb or 0) >= cap_mb for call in stops)
    evidence = (
        f"Its cap is {cap_mb:,.0f} MB, and the highest peak of {len(peaks):,} calls was {peak_mb:,.0f} MB."
    )
    if _is_often(stopped, usage):
        title, new_mb = "Its memory cap stops calls", _rounded(_HEADROOM * cap_mb)
        evidence = f"{stopped:,} of its last {len(usage.runs):,} calls were stopped at {cap_mb:,.0f} MB. "
        evidence += "How much they needed is not known."
        effect = "Fewer calls would be stopped, if they are ones that you want to serve."
    elif _NEARLY_FULL * cap_mb < peak_mb <= cap_mb + ALLOWANCE_MB:
        title, new_mb = "Its memory cap is close to its peak", _rounded(_HEADROOM * peak_mb)
        effect = "An input a little larger than any so far would not be stopped."
    elif len(peaks) >= MIN_CALLS and not stops and cap_mb > _FAR_ABOVE * peak_mb + _MIN_SAVING_MB:
        title = "Its memory cap is far above its peak"
        new_mb = _rounded(_HEADROOM * peak_mb + _MIN_SAVING_MB / 2)
        effect = "A runaway call would be stopped sooner"
        shares = f", and each call would leave {cap_mb - new_mb:,.0f} MB more for others."
        effect += "." if usage.plan.size else shares
    else:
        return None
    advice = Advice("memory_mb", usage.name, title, evidence, f"memory_mb={new_mb}", effect)
    # A `memory_mb` above its priority's limit (`usage.ceiling`) would stop the app from starting.
    if usage.ceiling is not None and new_mb > usage.ceiling[1]:
        return advice._replace(paste_in=f"the decorator, once the setting {usage.ceiling[0]} allows it")
    return advice


def _rounded(megabytes: float) -> int:
    return 64 * math.ceil(megabytes / 64)


def _leak(usage: Usage) -> Advice | None:
    """Report a leak only if the latest calls still leave memory allocated.

    A cache also grows at first, but stops when it is full, so it must not be reported as a leak.
    """
    kept = [call.kept_mb for call in usage.runs if call.kept_mb is not None][:_LEAK_CALLS]
    if len(kept) < MIN_CALLS // 2 or sum(kept) < _LEAK_TOTAL_MB:
        return None
    third = len(kept) // 3
    if any(statistics.median(part) < _LEAK_MB for part in (kept[:third], kept[third:-third])):
        return None
    each_mb = statistics.fmean(kept)
    where = next(filter(None, map(describe_leak, usage.profiled.profiles)), _WHERE_TO_LOOK)
    return Advice(
        "leak",
        usage.name,
        "Memory stays after each call",
        f"Each of its last {len(kept):,} warm calls left {each_mb:,.1f} MB behind on average, "
        f"{sum(kept):,.0f} MB in all. {where}",
        "@torch.inference_mode()",
        f"Left alone, it takes another 1 GB every {max(1, 1024 / each_mb):,.0f} calls until its process "
        f"ends. {_LEAK_FIXES}",
        paste_in="the line below the decorator",
    )


def _leak_that_filled_the_gpu(usage: Usage) -> Advice | None:
    """Report a leak that has made a call fail. Such calls leave nothing more behind, so `_leak` misses it."""
    if (where := describe_leak(usage.failed_by_leak)) is None:
        return None
    return Advice(
        "leak",
        usage.name,
        "A leak has filled the GPU",
        f"A recent call ran out of memory that earlier calls had left behind. {where}",
        "@torch.inference_mode()",
        f"Left alone, calls keep failing until the process ends. {_LEAK_FIXES}",
        paste_in="the line below the decorator",
    )
