"""The checks that help to place a call on a GPU, for `device="auto"` and `acquire_resources`.

The dispatcher picks the GPU with the most free memory. Before the call starts, its claim on that memory is
written to a file for other processes to read. The claim is checked against the claims of other processes, and
a test allocation is made. If either check fails, `runtime/lifecycle.py` queues the call again.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable

from ..config.settings import Settings
from ..core import clock, failures
from ..core.call import Call
from ..core.failures import Failure
from ..devices import cuda
from ..limits import watchdog
from ..runners import thread_pool
from .claims import Claim, Claims, Process
from .dispatcher import Dispatcher

_DISK_WAIT_S = 1.0
_GPU_WAIT_S = 60.0

log = logging.getLogger("gpu_dash")


class Placement:
    """Shares this process's GPU memory claims with other processes, and reads their claims.

    `read` is a function that reads the devices and passes the readings to the dispatcher.
    """

    def __init__(self, dispatcher: Dispatcher, settings: Settings, read: Callable[[], object]) -> None:
        self._dispatcher, self._read = dispatcher, read
        self._claims, self._freeze_s = Claims(settings), settings.claim_freeze_s
        self._published: dict[str, Claim] = {}
        self._sharing = threading.Lock()
        self._has_warned = False

    def readable_gpus(self) -> list[str]:
        """Read the GPUs and other processes' claims, and list the GPUs that can be picked for a call."""
        self._refresh()
        return self._dispatcher.readable_gpus()

    def still_fits(self, call: Call) -> bool:
        """Publish an admitted call's claim, and return whether it still fits beside others' claims."""
        self._refresh()
        return self._dispatcher.still_fits(call)

    def refresh_claims(self) -> None:
        """Publish and read the claims again. Call this once a second.

        It does nothing unless a call has let gpu_dash pick its GPU.
        """
        if self._published or self._dispatcher.has_placed_calls():
            self.share_claims_soon()

    def _refresh(self) -> None:
        """Update the claims and the device readings.

        The claims are files. If the disk hangs, stop waiting for them, and update only the device readings.
        """
        self.share_claims_soon().wait(_DISK_WAIT_S)
        self._read()

    def share_claims_soon(self) -> threading.Event:
        """On a pooled thread, publish this process's claims and read those of other processes.

        Return an event that is set when this is done.
        """
        done = threading.Event()

        def work() -> None:
            if self._sharing.acquire(timeout=_DISK_WAIT_S):
                try:
                    self._share()
                except Exception as error:
                    self._dispatcher.claims = []
                    if not self._has_warned:
                        self._has_warned = True
                        log.warning(
                            "Calls are placed without the claims in %s: %s", self._claims.folder, error
                        )
                finally:
                    self._sharing.release()

        thread_pool.submit(work, lambda _: done.set())
        return done

    def _share(self) -> None:
        with self._claims.locked(_DISK_WAIT_S):
            me, until = Process.from_pid(os.getpid()), time.time() + self._freeze_s
            name = f"app{id(self)}"
            wanted = {
                gpu.device: Claim(f"{name}-{cuda.index_of(gpu.device)}", gpu.uuid, mb, until, me, None)
                for gpu, mb in self._dispatcher.unallocated_reservations()
                if gpu.uuid is not None
            }
            for device in self._published.keys() - wanted.keys():
                self._claims.drop(self._published[device])
            self._published = wanted
            for claim in wanted.values():
                self._claims.add(claim)
            self._dispatcher.claims = self._claims.read_others()


def no_usable_gpu(name: str, failed_gpus: tuple[str, ...]) -> Failure:
    why = "no GPU's memory can be read, so none is picked. A decorator can name one with device=…"
    if failed_gpus:
        why = f"a first allocation failed on {', '.join(failed_gpus)}, and no other GPU can be read"
    return failures.busy(f"{name} could not be placed: {why}.")


def try_allocation(call: Call) -> Failure | None:
    """Try an allocation on the call's GPU, and return its failure, if any.

    If the GPU hangs, the call fails as busy after `_GPU_WAIT_S`. This separate timeout is needed because the
    call's own time limit has not started yet.
    """
    device, give_up_at = call.spec.device, clock.now() + _GPU_WAIT_S

    def check(now: float) -> float:
        if now >= give_up_at:
            call.fail(failures.busy(f"{call.spec.name} got no answer from {device} in {_GPU_WAIT_S:g} s."))
        return give_up_at - now

    watchdog.watch(check)
    try:
        problem = cuda.try_allocation(device)
    finally:
        watchdog.unwatch(check)
    return None if problem is None else failures.gpu_failed(call.spec.name, device, problem)
