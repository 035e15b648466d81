"""Sets the allocator's memory cap on one GPU, with `torch.cuda.set_per_process_memory_fraction`.

The cap applies to the whole process, and counts all the memory that torch reserves, including its cache.
"""

from __future__ import annotations

import sys

from . import allocator


class Cap:
    """The memory cap of one GPU, in bytes.

    If the app has set a cap of its own, gpu_dash never sets a higher cap. The app's cap is restored when
    gpu_dash removes its own.
    """

    def __init__(self, index: int) -> None:
        self.call_cap: int | None = None
        """The cap that enforces the memory limit of a call that runs alone."""
        self.budget: int | None = None
        """The cap from `max_memory_gb`. It stays in force between calls."""
        self._index = index
        self._app_fraction = 1.0
        self._is_set = False
        self._raises_oom_error: bool | None = None

    def apply(self) -> None:
        """Apply the lower of `call_cap` and `budget`. If neither is set, restore the app's own cap."""
        bounds = [bound for bound in (self.call_cap, self.budget) if bound is not None]
        if bounds:
            self._set(min(bounds))
        elif self._is_set:
            self._set_fraction(self._app_fraction)
            self._is_set = False

    def raises_oom_error(self) -> bool:
        """Return whether an allocation over the cap raises `OutOfMemoryError`.

        cuDNN and the app can catch that error and retry with less memory. On a MIG slice (a partition of a
        GPU), some versions of torch instead fail an NVML assertion while they build the error message. To
        find out which happens, this method tries one oversized allocation and caches the answer.
        """
        if self._raises_oom_error is None:
            torch = sys.modules["torch"]
            self._set(self._total_bytes() - 1)  # With a cap set, the request never reaches the GPU.
            try:
                torch.empty(2 * self._total_bytes(), dtype=torch.uint8, device=self._index)
            except RuntimeError as error:
                self._raises_oom_error = isinstance(error, torch.cuda.OutOfMemoryError)
            finally:
                self.apply()
        return bool(self._raises_oom_error)

    def is_tightest(self, bound: int | None) -> bool:
        """Return whether `bound` is the lowest limit on this process's VRAM.

        The other limits are the GPU's available memory, the app's own cap and `max_memory_gb`.
        """
        if bound is None:
            return False
        free, total = allocator.torch_cuda().mem_get_info(self._index)
        available = free + allocator.usage(self._index).reserved
        return bool(bound <= min(available, self._app_fraction * total, self.budget or bound))

    def _total_bytes(self) -> int:
        return int(allocator.torch_cuda().get_device_properties(self._index).total_memory)

    def _set(self, bound: int) -> None:
        cuda = allocator.torch_cuda()
        if not self._is_set and hasattr(cuda, "get_per_process_memory_fraction"):
            # With no cap, the cudaMallocAsync backend returns a fraction far above 1.
            self._app_fraction = min(1.0, float(cuda.get_per_process_memory_fraction(self._index)))
        self._is_set = True
        self._set_fraction(min(self._app_fraction, bound / self._total_bytes()))

    def _set_fraction(self, fraction: float) -> None:
        cuda = allocator.torch_cuda()
        with cuda.device(self._index):  # Without this block, torch changes this thread's current device.
            cuda.set_per_process_memory_fraction(fraction, self._index)
