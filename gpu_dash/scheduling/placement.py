"""Putting a call on the GPU with most room, for `device="auto"` and `acquire_resources`.

Admission chooses. Before the call starts, its choice is made known to other processes and checked against
their claims, and a first allocation is tried. If either fails, the call goes back to choose again.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial

from ..config.settings import Settings
from ..core import failures
from ..core.call import Call, CallResult
from ..devices import cuda
from ..limits import watchdog
from ..runners import thread_pool
from .claims import Claim, Claims, Process
from .dispatcher import Dispatcher

_DISK_WAIT_S = 1.0
_CARD_WAIT_S = 60.0

log = logging.getLogger("gpu_dash")


class Placement:
    """`read` reads the devices, and tells the dispatcher."""

    def __init__(self, dispatcher: Dispatcher, settings: Settings, read: Callable[[], object]) -> None:
        self._dispatcher, self._read = dispatcher, read
        self._claims, self._freeze_s = Claims(settings), settings.claim_freeze_s
        self._published: dict[str, Claim] = {}
        self._sharing = threading.Lock()
        self._has_warned = False

    def submit(self, call: Call, start: Callable[[], None], wait_s: float, probe: bool = True) -> None:
        """As `Dispatcher.submit`. Without `probe`, the call's worker makes the first allocation."""
        self._on_a_thread(call, partial(self._enter, call, start, wait_s, probe))

    def keep_up(self) -> None:
        """For once a second. An app that places nothing does not touch the claims."""
        if self._published or self._dispatcher.is_placing():
            self._share_soon()

    def _on_a_thread(self, call: Call, step: Callable[[], None]) -> None:
        def work() -> Callable[[], object]:
            try:
                step()
            except Exception as error:
                self._dispatcher.release(call)
                call.settle(CallResult(failures.raised(error), error=error))
            return _nothing

        thread_pool.submit(work)

    def _enter(self, call: Call, start: Callable[[], None], wait_s: float, probe: bool) -> None:
        self._refresh()
        devices = tuple(device for device in self._dispatcher.readable() if device not in call.failed_devices)
        if devices and not call.settled:
            confirm = partial(self._on_a_thread, call, partial(self._confirm, call, start, wait_s, probe))
            self._dispatcher.submit(call, confirm, devices=devices, wait_s=wait_s, must_fit=True)
            return
        why = "no GPU's memory can be read, so none is picked. A decorator can name one with device=…"
        if call.failed_devices:
            why = (
                f"a first allocation failed on {', '.join(call.failed_devices)}, and no other GPU can be read"
            )
        call.refuse(CallResult(failures.busy(f"{call.spec.name} could not be placed: {why}.")))

    def _confirm(self, call: Call, start: Callable[[], None], wait_s: float, probe: bool) -> None:
        self._refresh()
        device = call.spec.device
        if self._dispatcher.still_fits(call) and not call.settled:
            if not probe or (problem := _first_allocation(call)) is None:
                if not call.settled:
                    call.on_release = self._share_soon
                    start()
                    return
            else:
                log.warning("%s is passed over for %s: %s", device, call.spec.name, problem)
                call.failed_devices += (device,)
        self._dispatcher.release(call)
        self._share_soon()
        if not call.settled:
            call.start_over()
            self._enter(call, start, wait_s, probe)

    def _refresh(self) -> None:
        """A disk that hangs must not hold up a call, which then goes by NVML alone."""
        self._share_soon().wait(_DISK_WAIT_S)
        self._read()

    def _share_soon(self) -> threading.Event:
        done = threading.Event()

        def work() -> Callable[[], object]:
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
            return done.set

        thread_pool.submit(work)
        return done

    def _share(self) -> None:
        with self._claims.locked(_DISK_WAIT_S):
            me, until = Process.from_pid(os.getpid()), time.time() + self._freeze_s
            wanted = {
                card.device: Claim(f"app{id(self)}-{card.device[5:]}", card.uuid, mb, until, me, None)
                for card, mb in self._dispatcher.owed()
                if card.uuid is not None
            }
            for device in self._published.keys() - wanted.keys():
                self._claims.drop(self._published[device])
            self._published = wanted
            for claim in wanted.values():
                self._claims.add(claim)
            self._dispatcher.claims = self._claims.of_others()


def _first_allocation(call: Call) -> str | None:
    """The time limit has not begun, and a card that hangs must not keep the caller for ever."""
    device, give_up_at = call.spec.device, time.monotonic() + _CARD_WAIT_S

    def check(now: float) -> float:
        if now >= give_up_at:
            call.fail(failures.busy(f"{call.spec.name} got no answer from {device} in {_CARD_WAIT_S:g} s."))
        return give_up_at - now

    watchdog.watch(check)
    try:
        return cuda.first_allocation(device)
    finally:
        watchdog.unwatch(check)


def _nothing() -> None:
    pass
