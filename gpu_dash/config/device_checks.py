"""Settings that cannot work on the devices at hand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core.records import PRIORITIES
from ..devices import cuda
from ..devices.base import Reading
from .settings import Settings

_AMPERE = (8, 0)


class SettingProblem(NamedTuple):
    problem: str
    cure: str
    is_harmless: bool = False


def find_problems(
    settings: Settings, readings: Sequence[Reading], on_zerogpu: bool
) -> Iterator[SettingProblem]:
    """`readings` are the GPUs', and then the CPU's."""
    *gpus, ram = readings
    dedicated = ["device_id", "memory_optimization", "cuda_graphs"]
    if on_zerogpu:  # Its cards are seen only from inside a call.
        yield from _idle(settings, dedicated, "on ZeroGPU, which lends a GPU for one call")
        return
    if not gpus:
        yield from _idle(
            settings, [*dedicated, "max_memory_gb", "tensor_cores"], "here, where there is no GPU"
        )
    elif (settings.device_id or 0) >= len(gpus):
        yield SettingProblem(*no_such_gpu("device_id", settings.device_id or 0, len(gpus)))
    else:
        yield from _for_card(settings, gpus[settings.device_id or 0])
    yield from _for_memory(settings, gpus or [ram])


def no_such_gpu(option: str, index: int, count: int) -> tuple[str, str]:
    there = "the only visible GPU is 0" if count == 1 else f"the visible GPUs are 0 to {count - 1}"
    return f"{option} is {index}, but {there}.", "They are numbered after CUDA_VISIBLE_DEVICES is applied."


def _idle(settings: Settings, names: list[str], where: str) -> Iterator[SettingProblem]:
    for name in names:
        if (value := getattr(settings, name)) is not None and value is not False:
            yield SettingProblem(f"{name} does nothing {where}.", "Leave it unset.", is_harmless=True)


def _for_card(settings: Settings, card: Reading) -> Iterator[SettingProblem]:
    if card.capability is not None and card.capability < _AMPERE:
        lacks = f"compute capability 8.0, and {card.name} has {card.capability[0]}.{card.capability[1]}."
        if settings.tensor_cores:
            yield SettingProblem(f"tensor_cores (TF32) needs {lacks}", "Use mixed_precision instead.")
        if settings.mixed_precision == "bfloat16":
            yield SettingProblem(f"mixed_precision in bfloat16 needs {lacks}", "Set it to float16.")
    budget_mb = settings._budget_mb()
    if budget_mb is not None and card.total_mb is not None and budget_mb > card.total_mb:
        has = f"{card.name} has {card.total_mb / 1024:.1f} GB."
        yield SettingProblem(f"max_memory_gb is {settings.max_memory_gb:g}, but {has}", "Lower it.")
    if budget_mb is not None and (loaded_mb := cuda.allocated_mb(cuda.index_of(card.device))) >= budget_mb:
        problem = f"max_memory_gb is {settings.max_memory_gb:g}, which the app's weights alone pass."
        yield SettingProblem(problem, f"It holds {loaded_mb / 1024:.1f} GB now.")


def _for_memory(settings: Settings, devices: Sequence[Reading]) -> Iterator[SettingProblem]:
    if any(device.total_mb is None for device in devices):
        return
    largest = max(devices, key=lambda device: device.total_mb or 0)
    most_mb, holder = largest.total_mb or 0, largest.name
    if largest.device != "cpu" and (budget_mb := settings._budget_mb()) is not None and budget_mb < most_mb:
        most_mb, holder = budget_mb, "max_memory_gb"
    sizes: dict[str, object] = {f"{p}_memory_mb": settings._memory_ceiling(p) for p in PRIORITIES}
    sizes |= {f"memory_mb of {name}": own.get("memory_mb") for name, own in settings.functions.items()}
    for what, megabytes in sizes.items():
        if isinstance(megabytes, int | float) and megabytes > most_mb:
            problem = f"{what} is {megabytes:,g} MB, but {holder} has {most_mb:,.0f} MB in all."
            yield SettingProblem(problem, "Lower it.")
