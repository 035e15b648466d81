"""Finds models that are loaded, moved or used in the wrong process."""

from __future__ import annotations

from collections.abc import Iterator

from ... import Finding
from ..tracing.records import Call, Reach, Trace
from ..tracing.tensors import loads_weights, starts_cuda
from .wording import failure, finding, first_of_each, run_by

_NO_CUDA = 'fails with "Low-level CUDA init"'


def check(trace: Trace) -> Iterator[Finding]:
    yield from _loaded_in_gpu_call(trace)
    yield from _moved_in_gpu_call(trace)
    yield from _cuda_outside_gpu_call(trace)
    yield from _used_outside_gpu_call(trace)


def _loaded_in_gpu_call(trace: Trace) -> Iterator[Finding]:
    loads = [call for call in trace.calls if loads_weights(call)]
    at_start = {call.place[:2] for call in loads if call.place.handler is None}
    late = [
        call
        for call in loads
        if call.place.handler
        and call.place.gpu_call
        and not (call.place[:2] in at_start and call.place.reach)
    ]  # A line that ran at start, and now runs only under a condition, is taken to fill a cache.
    for call in first_of_each(late, lambda call: run_by(call.place)):
        text = (
            f"{run_by(call.place)} loads weights while it holds the GPU. The visitor's quota pays for that, "
            "and they are loaded again in each new worker."
        )
        cure = 'Load them at module level, and move them with .to("cuda") there.'
        yield finding("warning", "weights-loaded-in-gpu-call", call.place, text, cure)


def _moved_in_gpu_call(trace: Trace) -> Iterator[Finding]:
    moves = [call for call in trace.calls if call.owner_was_on_cuda is not None]
    swapped = {call.owner for call in moves if call.place.handler and not call.moves_to_cuda}
    placed = {call.owner for call in moves if not call.place.handler and call.moves_to_cuda}
    late = [
        call
        for call in moves
        if call.place.handler and call.place.gpu_call and call.moves_to_cuda and not call.owner_was_on_cuda
        if trace.is_shared(call.owner) and call.owner not in swapped and call.owner not in placed
        if getattr(call.owner, "kind", "") == "model"
    ]
    for call in first_of_each(late, lambda call: run_by(call.place)):
        text = (
            f"{run_by(call.place)} moves a model to CUDA while it holds the GPU. That is slower than "
            "ZeroGPU's own transfer, and the visitor's quota pays for it in each new worker."
        )
        cure = 'Call .to("cuda") at module level, unless the models do not fit on the GPU together.'
        yield finding("note", "weights-moved-in-gpu-call", call.place, text, cure)


def _cuda_outside_gpu_call(trace: Trace) -> Iterator[Finding]:
    after_import = trace.calls[trace.spaces_import[1] if trace.spaces_import else 0 :]
    uses = [call for call in after_import if _is_in_web_process(call) and _needs_real_cuda(call)]
    for call in first_of_each(uses, lambda call: call.place.handler and call.place.handler.function):
        if call.place.handler:
            text = f"{run_by(call.place)} uses CUDA outside a decorated function, so it {_NO_CUDA}."
            cure = "Do this inside the decorated function, or load the model at module level."
        else:
            text = f"{call.name} needs a real GPU, and the app has none while it starts, so it {_NO_CUDA}."
            cure = "Remove the call, or move it into the decorated function."
        yield failure("cuda-outside-gpu-call", call.place, text, cure)


def _needs_real_cuda(call: Call) -> bool:
    """Return whether `spaces` cannot fake the call. It fakes moves only at start, and for a fallback."""
    handler = call.place.handler
    is_move = call.moves_to_cuda and handler is not None and not handler.is_fallback
    return is_move or (starts_cuda(call) and call.place.reach == Reach.ALWAYS)


def _used_outside_gpu_call(trace: Trace) -> Iterator[Finding]:
    uses = [
        call
        for call in trace.calls
        if call.place.handler and _is_in_web_process(call)
        if any(map(trace.is_shared, call.cuda_operands))
    ]
    for call in first_of_each(uses, lambda call: run_by(call.place)):
        text = (
            f"{run_by(call.place)} computes with weights on CUDA outside a decorated function. They exist "
            "only inside one, so here they read as zeros and give a wrong result, or the call fails."
        )
        cure = "Decorate the function, or give it its own copy of the weights that stays on the CPU."
        yield failure("weights-used-outside-gpu-call", call.place, text, cure)


def _is_in_web_process(call: Call) -> bool:
    return call.place.gpu_call is None and call.place.reach < Reach.DOUBTFUL
