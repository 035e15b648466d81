"""A stand-in for one CUDA card behind torch's caching allocator, for machines that have none.

It keeps the rules that the meter relies on, which tests/gpu checks on a real card.
"""

from contextlib import nullcontext
from types import SimpleNamespace

MB = 2**20


class OutOfMemoryError(RuntimeError):
    pass


class Card:
    def __init__(self, total_mb, uuid="aaaa"):
        self.total, self.uuid = total_mb * MB, uuid
        self.allocated = self.reserved = self.peak = self.other_processes = 0
        self.fraction = 1.0
        self.stuck = 0
        """Cached, but neither usable nor releasable, like a CUDA graph's pool."""

    def as_torch(self):
        return SimpleNamespace(cuda=self, version=SimpleNamespace(cuda="12.8"))

    def allocate(self, megabytes):
        wanted = self.allocated + megabytes * MB
        if wanted + self.stuck > self.reserved:  # Cached blocks are handed out without a look at the cap.
            if wanted + self.stuck > min(self.fraction * self.total, self.total - self.other_processes):
                raise OutOfMemoryError(f"CUDA out of memory. Tried to allocate {megabytes} MiB.")
            self.reserved = wanted + self.stuck
        self.allocated, self.peak = wanted, max(self.peak, wanted)

    def free(self, megabytes):
        self.allocated -= megabytes * MB

    def is_initialized(self):
        return True

    def device(self, index):
        return nullcontext()

    def device_count(self):
        return 1

    def empty_cache(self):
        self.reserved = self.allocated + self.stuck

    def get_device_properties(self, index):
        return SimpleNamespace(name="Stand-in", total_memory=self.total, uuid=self.uuid)

    def mem_get_info(self, index):
        return self.total - self.reserved - self.other_processes, self.total

    def reset_peak_memory_stats(self, index):
        self.peak = self.allocated

    def get_per_process_memory_fraction(self, index):
        return self.fraction

    def set_per_process_memory_fraction(self, fraction, index):
        assert isinstance(fraction, float) and 0 <= fraction <= 1
        self.fraction = fraction

    def memory_stats_as_nested_dict(self, index):
        return {
            "allocated_bytes": {"all": {"current": self.allocated, "peak": self.peak}},
            "reserved_bytes": {"all": {"current": self.reserved}},
        }
