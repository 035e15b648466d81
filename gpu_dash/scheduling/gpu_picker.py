"""Admission for work that runs outside the app: a command, a job or a test."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..config.settings import Settings
from ..devices import cuda, inventory, nvml
from ..devices.base import Reading
from ..errors import GPUDashError, ResourcesUnavailable
from .admission import Admission, Pool, Request
from .claims import Claim, Claims, Process, occupancy

POLL_S = 0.25
_DRIVERS_OWN_MB = 768
"""Up to this much of a card that no process uses is taken to be the driver's, and never to come free."""


class GPUPicker:
    """The visible cards, or `only` some. With `trusting`, only a claim makes a card count as shared."""

    def __init__(
        self,
        settings: Settings,
        only: Sequence[str] | None = None,
        slots: float = math.inf,
        trusting: bool = False,
    ) -> None:
        visible = nvml.visible_cards()
        if not visible:
            raise ResourcesUnavailable(inventory.why_none())
        chosen = visible if only is None else [_named(name, visible) for name in only]
        self.readings = {card.device: card for card in chosen if card.total_mb is not None and card.uuid}
        if not self.readings:
            names = ", ".join(f"{card.device} ({card.name})" for card in chosen)
            raise ResourcesUnavailable(
                f"NVML cannot read the memory or the UUID of {names}, so there is none to pick."
            )
        self.claims = Claims(settings)
        pools = {device: Pool(slots, card.total_mb or 0) for device, card in self.readings.items()}
        self.admission = Admission(pools, math.inf)
        self._trusting = trusting
        self._largest_mb = max(map(_usable_mb, self.readings.values()))

    def too_large(self, memory_mb: float) -> str | None:
        if memory_mb <= self._largest_mb:
            return None
        return f"It needs {memory_mb:,g} MB, and the largest GPU has {self._largest_mb:,.0f} MB to give."

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.claims.locked())
            except OSError as error:
                raise GPUDashError(
                    f"The claims in {self.claims.folder} cannot be used: {error}. "
                    "GPU_DASH_HOME chooses another folder."
                ) from None
            yield

    def look(
        self, others: Sequence[Claim], allocated_mb: Callable[[Reading], float] = lambda card: 0
    ) -> None:
        """Read the cards again. `allocated_mb` is as for `occupancy`."""
        for card in nvml.visible_cards():
            if (pool := self.admission.pools.get(card.device)) is not None:
                self.readings[card.device] = card
                seen = occupancy(card, others, allocated_mb(card))
                pool.see(seen and seen._replace(has_others=seen.has_others and not self._trusting))
                if card.total_mb is not None and card.free_mb is not None:
                    self.admission.measure(card.device, card.total_mb, card.free_mb)

    def try_to_claim(self, name: str, memory_mb: float, for_s: float) -> tuple[Reading, Claim] | None:
        """Claim this much, less what this process holds, on the card with most room, if one has it."""
        me = Process.from_pid(os.getpid())

        def held_mb(card: Reading) -> float:
            return min(memory_mb, max(me.used_mb(card), cuda.held_mb(cuda.index_of(card.device))))

        with self.locked():
            self.look(self.claims.of_others(), held_mb)
            request = Request("", "normal", memory_mb, tuple(self.readings), 0, must_fit=True)
            self.admission.arrive(request)
            self.admission.leave(request)
            if request.granted is None:
                return None
            card = self.readings[request.granted]
            claim = Claim(name, card.uuid or "", memory_mb, time.time() + for_s, me, me)
            self.claims.add(claim)
            return card, claim

    def rooms(self) -> str:
        pools: Mapping[str, Pool] = self.admission.pools
        return ", ".join(
            f"{device} "
            + (
                "cannot be read"
                if pool.occupancy is None
                else f"has room for {max(0, pool.placing_room_mb):,.0f} MB"
            )
            for device, pool in pools.items()
        )


def _usable_mb(card: Reading) -> float:
    is_idle = not card.processes and (card.used_mb or 0) <= _DRIVERS_OWN_MB
    return (card.free_mb if is_idle else card.total_mb) or 0


def _named(name: str, visible: list[Reading]) -> Reading:
    by_index = [card for card in visible if card.device in (name, f"cuda:{name}")]
    matches = by_index or [card for card in visible if len(name) > 4 and (card.uuid or "").startswith(name)]
    if len(matches) != 1:
        known = ", ".join(f"{card.device[5:]} ({card.name}, {card.uuid})" for card in visible)
        raise GPUDashError(f"{name!r} does not name one GPU. The visible ones are {known}.")
    return matches[0]


def environment_for(uuid: str, settings: Settings) -> dict[str, str]:
    """For a program that is to see one card, or none. To it that card is number 0."""
    return (
        os.environ
        | {"CUDA_VISIBLE_DEVICES": uuid}
        | ({"GPU_DASH_DEVICE_ID": "0"} if settings.device_id else {})
    )
