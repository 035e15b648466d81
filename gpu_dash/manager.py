"""The public manager, which reserves devices for `with` blocks, cancels calls and reports statistics."""

from __future__ import annotations

import threading
import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from .config import options, parsers
from .config.settings import Settings
from .core import clock, environment
from .core.context import GPUContext, current_context, enclosing_context
from .core.records import CallRecord, Priority
from .devices import cuda
from .errors import ResourcesUnavailable
from .runtime import live_settings
from .runtime.acquire import Allocation
from .runtime.engine import Engine


class GPUResourceManager:
    """Decides when each call may start, enforces its limits, and records it in the history.

    Most apps never create a manager: decorators and the Stats tab share `get_gpu_manager()`.

    Args:
        enable_gpu: With `False`, everything runs on the CPU.
        auto_cleanup: Interrupt an `acquire_resources` block that runs past its priority's time limit.
        max_concurrent: How many calls can run at once on each device. It overrides the setting.
    """

    def __init__(
        self,
        enable_gpu: bool = True,
        auto_cleanup: bool = True,
        max_concurrent: int | None = None,
        *,
        settings: Settings | None = None,
    ) -> None:
        settings = settings or Settings()
        if max_concurrent is not None:
            settings = settings._with({"max_concurrent": max_concurrent}, "an argument")
        self._auto_cleanup = auto_cleanup
        self._engine = Engine(settings, enable_gpu)

    @property
    def settings(self) -> Settings:
        return self._engine.settings

    def update_settings(self, **changes: object) -> Settings:
        """Change settings while the app runs, and return the new `Settings`. `None` restores a default.

        The changes are checked against this machine's devices and the decorated functions. If any change is
        invalid, SettingsError is raised and no change is applied. Changes last until the process ends.

            manager.update_settings(max_concurrent=2, functions={"render": {"time_limit": 30}})
        """
        live_settings.apply(self._engine, changes)
        return self.settings

    def acquire_resources(
        self,
        priority: Priority = "normal",
        memory_required: float = 2048,
        *,
        wait: float = 0,
        cpu_fallback: bool = True,
    ) -> AbstractContextManager[GPUContext]:
        """Reserve `memory_required` MB for a `with` block, on the GPU with the most free memory.

        If no GPU has room within `wait` seconds, the block runs on the CPU. With `cpu_fallback=False`,
        ResourcesUnavailable is raised instead. Inside a decorated call, the block gets that call's context.

            with manager.acquire_resources("high", 4096) as context:
                model.to(context.device)
        """
        priority = options.read("priority", priority, options.priority)
        memory_mb = options.read("memory_required", memory_required, partial(parsers.megabytes, zero=True))
        wait_s = options.read("wait", wait, partial(parsers.seconds, zero=True))
        options.check_ceiling("memory_required", memory_mb, priority, self.settings)
        if (context := enclosing_context()) is not None:
            return nullcontext(context)
        if self._engine.on_zerogpu:
            raise ResourcesUnavailable(
                "On ZeroGPU a GPU exists only inside a decorated function. "
                "Move this block into one with @zerogpu_decorator."
            )
        return Allocation(self._engine, priority, memory_mb, wait_s, cpu_fallback, self._auto_cleanup)

    def get_device_string(self, context: GPUContext | None = None) -> str:
        """Return the device of `context`, or else of the current call, or else the default device."""
        context = context or current_context()
        return self._engine.default_device if context is None else context.device

    def cancel(self, call_id: str) -> bool:
        """Stop a queued or running call. Its caller gets CallCancelled. Return False if it has ended."""
        calls = self._engine.calls()
        return any(call.cancel("the manager was told to stop it") for call in calls if call.id == call_id)

    def cleanup_all(self) -> None:
        """Cancel every call, and free the VRAM that torch has cached."""
        calls = self._engine.calls()
        for call in reversed(calls):  # Cancel queued calls first, or they would take the freed slots.
            call.cancel("cleanup_all() was called")
        deadline = time.monotonic() + 1
        for call in calls:
            call.wait_for_release(deadline)
        cuda.free_cache()

    def get_statistics(self) -> dict[str, Any]:
        """Return the current state as a JSON-ready dict. `calls` has the ids that `cancel` takes."""
        engine, now = self._engine, clock.now()
        calls = engine.calls_in_progress()
        active = [call for call in calls if call.admitted]
        return {
            "gpu_enabled": bool(engine.gpus),
            "is_zerogpu": environment.is_zerogpu(),
            "active_contexts": len(active),
            "waiting": len(calls) - len(active),
            "total_memory_used_mb": sum(call.spec.memory_mb or 0 for call in active),
            "total_requests": engine.total_requests,
            "max_concurrent": engine.max_concurrent,
            "active_priorities": [call.spec.priority for call in active],
            "oldest_context_age_s": max((now - call.made_at for call in active), default=None),
            "calls": [
                {"id": call.id, "function": call.spec.name, "state": call.display_state} for call in calls
            ],
            "dropped_records": engine.history.dropped,
        }

    def recent_calls(self, limit: int = 100) -> list[CallRecord]:
        """Return this manager's latest finished calls, newest first. The last 1,000 are kept."""
        return self._engine.history.recent(options.read("limit", limit, partial(parsers.count, minimum=0)))


_shared: GPUResourceManager | None = None
_shared_lock = threading.Lock()


def get_gpu_manager() -> GPUResourceManager:
    """Return the shared manager, which decorators and the Stats tab use by default."""
    global _shared
    if _shared is None:
        with _shared_lock:
            _shared = _shared or GPUResourceManager()
    return _shared
