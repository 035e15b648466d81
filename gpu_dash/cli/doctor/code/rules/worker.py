"""Finds the features that a ZeroGPU worker does not support."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ... import Finding
from ..tracing.records import Call, Reach, Trace
from ..tracing.values import TRUE, Function, constant
from .wording import failure, finding, run_by

_STARTS_PROCESSES = re.compile(
    r"(torch\.)?multiprocessing\.(get_context\(\)\.|pool\.)?(Pool|Process|Manager|spawn)"
    r"|concurrent\.futures\.(process\.)?ProcessPoolExecutor"
)
_FLASH_ATTENTION_3 = re.compile(r"kernels-community/[\w-]{0,20}flash-attn3\S*|flash_attention_3|_flash_3\w*")


def check(trace: Trace) -> Iterator[Finding]:
    for call in trace.calls:
        if call.place.reach < Reach.DOUBTFUL:
            yield from _child_processes(call)
            yield from _compile(call, trace)
            yield from _flash_attention_3(call)


def _child_processes(call: Call) -> Iterator[Finding]:
    if call.place.gpu_call is None:
        return
    workers = constant(call.arguments.get(5, "num_workers"))
    is_loader = (
        call.name.startswith("torch.")
        and call.method == "DataLoader"
        and isinstance(workers, int)
        and workers > 0
    )
    if is_loader or _STARTS_PROCESSES.fullmatch(call.name):
        text = (
            f"{run_by(call.place)} starts processes with {call.method}, which a GPU worker may not do. "
            'It fails with "daemonic processes are not allowed to have children".'
        )
        cure = (
            "Set num_workers=0."
            if is_loader
            else "Use threads, or do this work outside the decorated function."
        )
        yield failure("process-in-gpu-call", call.place, text, cure)


def _compile(call: Call, trace: Trace) -> Iterator[Finding]:
    target = call.arguments.get(0, "model")
    is_used = target in trace.entered if isinstance(target, Function) else target is not None
    is_function = call.name in ("torch.compile", "torch.compile()") and is_used
    is_method = call.method.startswith("compile") and getattr(call.owner, "kind", "") == "model"
    if (is_function or is_method) and call.arguments.get(None, "disable") != TRUE:
        text = (
            "ZeroGPU does not support torch.compile. A new worker has to compile again on the visitor's "
            "quota, and the compiler may fail there."
        )
        cure = "Remove it, or compile ahead of time with spaces.aoti_compile."
        yield finding("warning", "torch-compile", call.place, text, cure)


def _flash_attention_3(call: Call) -> Iterator[Finding]:
    if call.method not in ("get_kernel", "from_pretrained", "set_attention_backend"):
        return
    if any(_FLASH_ATTENTION_3.fullmatch(str(constant(value))[:100]) for value in call.arguments.values()):
        text = (
            "Flash Attention 3 does not run on ZeroGPU's current GPU: it fails to load, or kills the worker."
        )
        yield finding("warning", "flash-attention-3", call.place, text, 'Use "sdpa", or Flash Attention 2.')
