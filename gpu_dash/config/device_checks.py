"""Finds settings that cannot work, or have no effect, on this machine's devices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core.records import PRIORITIES
from ..devices import cuda
from ..devices.base import Reading
from .settings import Settings

_AMPERE_CAPABILITY = (8, 0)


class SettingProblem(NamedTuple):
    problem: str
    cure: str
    """What the user should do about the problem."""
    is_harmless: bool = False
    """True if the setting is merely ignored, and breaks nothing."""


def find_problems(
    settings: Settings, readings: Sequence[Reading], on_zerogpu: bool
) -> Iterator[SettingProblem]:
    """Yield each problem with the settings. `readings` has one item per GPU, then one for the CPU."""
    *gpus, ram = readings
    dedicated_gpu_only = ["device_id", "memory_optimization", "cuda_graphs"]
    if on_zerogpu:  # ZeroGPU's GPUs are visible only inside a call.
        yield from _settings_without_effect(
            settings, dedicated_gpu_only, "on ZeroGPU, which lends a GPU for one call"
        )
        return
    if not gpus:
        yield from _settings_without_effect(
            settings, [*dedicated_gpu_only, "max_memory_gb", "tensor_cores"], "here, where there is no GPU"
        )
    elif (settings.device_id or 0) >= len(gpus):
        yield SettingProblem(*no_such_gpu("device_id", settings.device_id or 0, len(gpus)))
    else:
        yield from _gpu_problems(settings, gpus[settings.device_id or 0])
    yield from _memory_limit_problems(settings, gpus or [ram])


def no_such_gpu(option: str, index: int, count: int) -> tuple[str, str]:
    """Return the error message for a GPU index that does not exist, and a hint."""
    visible = "the only visible GPU is 0" if count == 1 else f"the visible GPUs are 0 to {count - 1}"
    return f"{option} is {index}, but {visible}.", "GPUs are numbered after CUDA_VISIBLE_DEVICES is applied."


def _settings_without_effect(settings: Settings, names: list[str], where: str) -> Iterator[SettingProblem]:
    """Yield a "does nothing" problem for each setting in `names` that the user has set."""
    for name in names:
        if (value := getattr(settings, name)) is not None and value is not False:
            yield SettingProblem(f"{name} does nothing {where}.", "Leave it unset.", is_harmless=True)


def _gpu_problems(settings: Settings, gpu: Reading) -> Iterator[SettingProblem]:
    """Yield a problem for each setting that needs a newer or larger GPU than the default GPU."""
    if gpu.capability is not None and gpu.capability < _AMPERE_CAPABILITY:
        requirement = f"compute capability 8.0, and {gpu.name} has {gpu.capability[0]}.{gpu.capability[1]}."
        if settings.tensor_cores:
            yield SettingProblem(f"tensor_cores (TF32) needs {requirement}", "Use mixed_precision instead.")
        if settings.mixed_precision == "bfloat16":
            yield SettingProblem(f"mixed_precision in bfloat16 needs {requirement}", "Set it to float16.")
    budget_mb = settings._budget_mb()
    if budget_mb is not None and gpu.total_mb is not None and budget_mb > gpu.total_mb:
        gpu_size = f"{gpu.name} has {gpu.total_mb / 1024:.1f} GB."
        yield SettingProblem(f"max_memory_gb is {settings.max_memory_gb:g}, but {gpu_size}", "Lower it.")
    if budget_mb is not None and (loaded_mb := cuda.allocated_mb(cuda.index_of(gpu.device))) >= budget_mb:
        problem = f"max_memory_gb is {settings.max_memory_gb:g}, which the app's weights alone exceed."
        yield SettingProblem(problem, f"The app holds {loaded_mb / 1024:.1f} GB now.")


def _memory_limit_problems(settings: Settings, devices: Sequence[Reading]) -> Iterator[SettingProblem]:
    """Yield a problem for each memory limit that exceeds the largest device's memory, or `max_memory_gb`."""
    if any(device.total_mb is None for device in devices):
        return
    largest = max(devices, key=lambda device: device.total_mb or 0)
    max_mb, limited_by = largest.total_mb or 0, largest.name
    if largest.device != "cpu" and (budget_mb := settings._budget_mb()) is not None and budget_mb < max_mb:
        max_mb, limited_by = budget_mb, "max_memory_gb"
    sizes: dict[str, object] = {f"{p}_memory_mb": settings._memory_ceiling(p) for p in PRIORITIES}
    sizes |= {f"memory_mb of {name}": limits.get("memory_mb") for name, limits in settings.functions.items()}
    for label, megabytes in sizes.items():
        if isinstance(megabytes, int | float) and megabytes > max_mb:
            problem = f"{label} is {megabytes:,g} MB, but {limited_by} has {max_mb:,.0f} MB in all."
            yield SettingProblem(problem, "Lower it.")
