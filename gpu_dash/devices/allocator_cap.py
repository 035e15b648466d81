"""The allocator's cap on one device. It belongs to the whole process, and counts all that torch reserves."""

from __future__ import annotations

import sys

from . import allocator


class Cap:
    """Sizes are in bytes. The app's own cap, if it has set one, is kept and put back."""

    def __init__(self, index: int) -> None:
        self.of_call: int | None = None
        self.budget: int | None = None
        """The process's, which stays in force between calls."""
        self._index = index
        self._own_fraction = 1.0
        self._is_set = False
        self._refuses_cleanly: bool | None = None

    def apply(self) -> None:
        bounds = [bound for bound in (self.of_call, self.budget) if bound is not None]
        if bounds:
            self._set(min(bounds))
        elif self._is_set:
            self._set_fraction(self._own_fraction)
            self._is_set = False

    def refuses_cleanly(self) -> bool:
        """Whether a refusal is an `OutOfMemoryError`, which cuDNN and the app can catch to try with less.

        On a MIG slice, some versions of torch fail an NVML assertion while they word that error. One refused
        allocation shows which it is.
        """
        if self._refuses_cleanly is None:
            torch = sys.modules["torch"]
            self._set(self._total() - 1)  # So that the card is never asked.
            try:
                torch.empty(2 * self._total(), dtype=torch.uint8, device=self._index)
            except RuntimeError as error:
                self._refuses_cleanly = isinstance(error, torch.cuda.OutOfMemoryError)
            finally:
                self.apply()
        return bool(self._refuses_cleanly)

    def is_nearest(self, bound: int | None) -> bool:
        """Whether an allocation meets this bound before the card's end, the app's own cap or the budget."""
        if bound is None:
            return False
        free, total = allocator.torch_cuda().mem_get_info(self._index)
        on_card = free + allocator.usage(self._index).reserved
        return bool(bound <= min(on_card, self._own_fraction * total, self.budget or bound))

    def _total(self) -> int:
        return int(allocator.torch_cuda().get_device_properties(self._index).total_memory)

    def _set(self, bound: int) -> None:
        cuda = allocator.torch_cuda()
        if not self._is_set and hasattr(cuda, "get_per_process_memory_fraction"):
            # With no cap, the cudaMallocAsync backend gives far more than 1.
            self._own_fraction = min(1.0, float(cuda.get_per_process_memory_fraction(self._index)))
        self._is_set = True
        self._set_fraction(min(self._own_fraction, bound / self._total()))

    def _set_fraction(self, fraction: float) -> None:
        cuda = allocator.torch_cuda()
        with cuda.device(self._index):  # Otherwise torch leaves this thread on that device.
            cuda.set_per_process_memory_fraction(fraction, self._index)
