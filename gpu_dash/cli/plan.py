"""`gpu-dash plan`: estimates how many calls fit on each GPU at once. It changes no settings."""

from __future__ import annotations

import argparse
from typing import Any

from ..config.settings import Settings
from ..core.text import printable
from ..devices import inventory, nvml
from ..devices.base import Reading
from ..errors import GPUDashError
from ..scheduling import capacity
from ..scheduling.admission import MARGIN
from ..scheduling.capacity import Need
from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help_text = "a call's working memory, instead of the measured peaks"
    parser.add_argument("--memory-mb", type=common.megabytes, metavar="N", help=help_text)
    common.add_json_option(parser)
    common.add_history_options(parser)
    parser.set_defaults(run=_plan)


def _plan(arguments: argparse.Namespace) -> int:
    settings, gpus, needs = Settings(), nvml.visible_gpus(), list[Need]()
    problems = [] if gpus else [inventory.explain_no_gpu()]
    if gpus:
        try:
            needs = _find_needs(arguments)
        except GPUDashError as error:
            problems.append(f"{error} Or give --memory-mb.")
    loaded_mb, budget_mb = max((need.loaded_mb for need in needs), default=0), settings._budget_mb()
    rows: list[dict[str, Any]] = []
    for need in needs:
        fits = {gpu.device: capacity.count_fitting(gpu, need.memory_mb, loaded_mb, budget_mb) for gpu in gpus}
        rows.append(need._asdict() | {"at_once": fits})
    device = f"cuda:{settings.device_id or 0}"
    max_concurrent = None
    if None in (counts := [row["at_once"].get(device) for row in rows]):
        problems.append(_device_problem(device, "is not visible, or its memory cannot be read"))
    elif 0 in counts:
        problems.append(_device_problem(device, "has no room for one call of each"))
    elif counts:
        max_concurrent = min(counts)
    data = {
        "cards": [
            {name: getattr(gpu, name) for name in ("device", "name", "total_mb", "free_mb")} for gpu in gpus
        ],
        "functions": rows,
        "max_concurrent": max_concurrent,
        "problems": problems,
    }
    lines = [
        *_table_lines(gpus, needs, rows),
        *([_advice_text(max_concurrent, device, needs, loaded_mb)] if max_concurrent else []),
        *problems,
    ]
    common.print_result(arguments, data, "\n".join(lines))
    return 1 if problems else 0


def _device_problem(device: str, fault: str) -> str:
    return f"The default device, {device}, {fault}. The setting device_id chooses another."


def _find_needs(arguments: argparse.Namespace) -> list[Need]:
    if arguments.memory_mb:
        return [Need(None, arguments.memory_mb)]
    with common.open_history(arguments) as (_, stored):
        if needs := capacity.measured_needs(stored.store):
            return needs
    raise GPUDashError("The history has no call that ran alone on a GPU and completed.")


def _table_lines(gpus: list[Reading], needs: list[Need], rows: list[dict[str, Any]]) -> list[str]:
    if not needs:
        return []
    lines = [
        f"{gpu.device}  {gpu.name}: "
        + ("memory unknown" if gpu.free_mb is None else f"{gpu.free_mb:,.0f} of {gpu.total_mb:,.0f} MB free")
        for gpu in gpus
    ]
    table = [["Calls at once", "MB each", *(gpu.device for gpu in gpus)]]
    for need, row in zip(needs, rows, strict=True):
        counts = [
            "-" if n is None else f"{n}{'+' * (n == capacity.MAX_AT_ONCE)}" for n in row["at_once"].values()
        ]
        table.append([printable(need.function or "a call"), f"{need.memory_mb:,.0f}", *counts])
    width = max(len(cells[0]) for cells in table)
    return [
        *lines,
        "",
        *(cells[0].ljust(width) + "".join(cell.rjust(10) for cell in cells[1:]) for cells in table),
        "",
    ]


def _advice_text(max_concurrent: int, device: str, needs: list[Need], loaded_mb: float) -> str:
    """Return the text that recommends `max_concurrent` and says what the estimate assumes."""
    margin = f", and leave a {100 * MARGIN:.0f} % margin" if max_concurrent > 1 else ""
    lines = [
        f"max_concurrent = {max_concurrent}",
        f"That many calls of the largest function fit on {device}{margin}. This estimate considers only "
        "memory: more calls at once are not always faster.",
    ]
    if loaded_mb:
        lines.append(
            f"The app has {loaded_mb:,.0f} MB of weights. The memory in use now is assumed to include them. "
            "If the app is not running and other programs are, fewer calls fit."
        )
    lines += [
        f"{printable(need.function or '')} reserves {need.reserved_mb:,g} MB, so fewer may be let in."
        for need in needs
        if need.reserved_mb
        and max_concurrent > 1
        and need.reserved_mb > max(other.memory_mb for other in needs)
    ]
    return "\n".join(lines)
