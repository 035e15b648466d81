"""Time and memory limits, named failures and a live Stats tab for Hugging Face Spaces.

The names in `__all__` are the public interface. Every submodule is private.
"""

from .compat import reload_mode

reload_mode.keep_first_import(__name__)

# ruff: noqa: E402
from .compat import spaces_internals
from .config.settings import Settings
from .core import environment
from .core.context import GPUContext, current_context
from .core.records import CallRecord
from .dashboard.routes import routes
from .dashboard.tab import stats_tab
from .decorator import zerogpu_decorator
from .errors import (
    CallCancelled,
    GPUDashError,
    MemoryLimitExceeded,
    ResourcesUnavailable,
    SettingsError,
    TimeLimitExceeded,
    WorkerDied,
)
from .manager import GPUResourceManager, get_gpu_manager
from .runtime import fork_hooks

__all__ = [
    "CallCancelled",
    "CallRecord",
    "GPUContext",
    "GPUDashError",
    "GPUResourceManager",
    "MemoryLimitExceeded",
    "ResourcesUnavailable",
    "Settings",
    "SettingsError",
    "TimeLimitExceeded",
    "WorkerDied",
    "current_context",
    "get_gpu_manager",
    "routes",
    "stats_tab",
    "zerogpu_decorator",
]

fork_hooks.install()
if environment.is_zerogpu():
    spaces_internals.load()  # `spaces` has to patch torch before the app touches CUDA.
