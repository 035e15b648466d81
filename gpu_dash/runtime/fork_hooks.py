"""Everything that gpu_dash does when the process forks, in order.

A child gets a copy of the parent's memory, but only the thread that forked. So each module that keeps a
thread, a lock or a measurement in a global variable has to reset that variable in the child. Those resets are
listed here.
"""

from __future__ import annotations

import functools
import os

from ..compat import output_streams, threading_internals
from ..core import call_ids, visitors
from ..devices import block_owners, cuda_meter, host, ram_meter, retained_memory
from ..history import fork_lock
from ..limits import container_ram, line_hooks, watchdog
from ..profiling import sampler, vram
from ..runners import thread_pool
from ..runners.workers import child, file_descriptors, fork, seeds, shared_status
from . import shutdown

_BEFORE = (seeds.draw, fork_lock.acquire_all)
_IN_PARENT = (fork_lock.release_all,)
_IN_CHILD = (
    child.note_fork_time,
    # Locks, and threads that the child does not have.
    fork_lock.reset_after_fork,
    threading_internals.reset_after_fork,
    line_hooks.reset_after_fork,
    watchdog.reset_after_fork,
    sampler.reset_after_fork,
    thread_pool.reset_after_fork,
    # Measurements of the parent's memory.
    host.reset_after_fork,
    ram_meter.reset_after_fork,
    cuda_meter.reset_after_fork,
    block_owners.reset_after_fork,
    retained_memory.reset_after_fork,
    container_ram.reset_after_fork,
    # The parent's calls, sockets and history.
    call_ids.restart,
    output_streams.reset_after_fork,
    vram.reset_after_fork,
    visitors.reset_after_fork,
    fork.reset_after_fork,
    file_descriptors.reset_after_fork,
    shutdown.reset_engines_after_fork,
    shutdown.restore_sigterm_handler,
    # What a worker needs from its parent.
    shared_status.inherit_table,
    seeds.inherit,
)


@functools.cache
def install() -> None:
    """Register the hooks one by one, so that Python runs the others if one of them raises."""
    if not hasattr(os, "register_at_fork"):
        return
    for hook in reversed(_BEFORE):  # Python runs `before` hooks in reverse order.
        os.register_at_fork(before=hook)
    for hook in _IN_PARENT:
        os.register_at_fork(after_in_parent=hook)
    for hook in _IN_CHILD:
        os.register_at_fork(after_in_child=hook)
