"""Reads the RAM limits that a container sets on this process through cgroups."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_UNLIMITED = 2**60

# For each cgroup version: the limit file, the usage file, and the keys of memory.stat that count caches.
_Files = tuple[str, str, tuple[str, ...]]
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable"))


class Group(NamedTuple):
    """One cgroup that has a memory limit. Sizes are in bytes."""

    limit: int
    usage_file: Path
    caches: tuple[str, ...]

    def free(self, exact_below: float = float("inf")) -> int:
        """Return the bytes left under the limit, including caches that Linux can reclaim.

        Reading the cache sizes is slow, so they are not added if at least `exact_below` bytes are already
        free.
        """
        try:
            free = self.limit - int(self.usage_file.read_bytes())
            if free < exact_below:
                lines = self.usage_file.with_name("memory.stat").read_text().splitlines()
                stat = dict(line.split() for line in lines)
                free += sum(int(stat.get(cache, 0)) for cache in self.caches)
        except (OSError, ValueError):  # The cgroup has been removed.
            return self.limit
        return max(0, min(free, self.limit))


def find_limits(root: Path = Path("/")) -> list[Group]:
    """Return each cgroup that limits this process's memory."""
    groups = []
    for folder, (limit_file, usage_file, caches) in _folders(root):
        try:
            limit = int((folder / limit_file).read_text())
        except (OSError, ValueError):  # In cgroup v2, the file holds "max" if there is no limit.
            continue
        if limit < _UNLIMITED:
            groups.append(Group(limit, folder / usage_file, caches))
    return groups


def _folders(root: Path) -> Iterator[tuple[Path, _Files]]:
    """Yield the folder of this process's memory cgroup and of each ancestor, with the file names to read."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        # A container may see its own group at the mount's root, and any ancestor may set the limit.
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            yield mount / group, _V1 if controllers else _V2
