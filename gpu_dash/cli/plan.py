"""`gpu-dash plan`. It only reads."""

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
from . import common as shared


def add(parser: argparse.ArgumentParser) -> None:
    about = "a call's working memory, in place of the measured peaks"
    parser.add_argument("--memory-mb", type=shared.megabytes, metavar="N", help=about)
    shared.add_json(parser)
    shared.add_history(parser)
    parser.set_defaults(run=_plan)


def _plan(arguments: argparse.Namespace) -> int:
    settings, cards, needs = Settings(), nvml.visible_cards(), list[Need]()
    problems = [] if cards else [inventory.why_none()]
    if cards:
        try:
            needs = [Need(None, arguments.memory_mb)] if arguments.memory_mb else _measured(arguments)
        except GPUDashError as error:
            problems.append(f"{error} Or give --memory-mb.")
    loaded_mb, budget_mb = max((need.loaded_mb for need in needs), default=0), settings._budget_mb()
    rows: list[dict[str, Any]] = []
    for need in needs:
        fits = {card.device: capacity.fitting(card, need.memory_mb, loaded_mb, budget_mb) for card in cards}
        rows.append(need._asdict() | {"at_once": fits})
    device = f"cuda:{settings.device_id or 0}"
    counts = [row["at_once"].get(device) for row in rows]
    most = None if not counts or None in counts else min(counts) or None
    if counts and most is None:
        why = (
            "is not visible, or its memory cannot be read"
            if None in counts
            else "has no room for one call of each"
        )
        problems.append(f"The default device, {device}, {why}. The setting device_id chooses another.")
    data = {
        "cards": [
            {name: getattr(card, name) for name in ("device", "name", "total_mb", "free_mb")}
            for card in cards
        ],
        "functions": rows,
        "max_concurrent": most,
        "problems": problems,
    }
    lines = [
        *_table(cards, needs, rows),
        *([_advice(most, device, needs, loaded_mb)] if most else []),
        *problems,
    ]
    shared.report(arguments, data, "\n".join(lines))
    return 1 if problems else 0


def _measured(arguments: argparse.Namespace) -> list[Need]:
    with shared.history(arguments) as (_, taken):
        if needs := capacity.measured(taken.store):
            return needs
    raise GPUDashError("The history has no call that ran alone on a GPU to its end.")


def _table(cards: list[Reading], needs: list[Need], rows: list[dict[str, Any]]) -> list[str]:
    if not needs:
        return []
    lines = [
        f"{card.device}  {card.name}: "
        + (
            "memory unknown"
            if card.free_mb is None
            else f"{card.free_mb:,.0f} of {card.total_mb:,.0f} MB free"
        )
        for card in cards
    ]
    table = [["Calls at once", "MB each", *(card.device for card in cards)]]
    for need, row in zip(needs, rows, strict=True):
        counts = [
            "-" if n is None else f"{n}{'+' * (n == capacity.MOST_AT_ONCE)}" for n in row["at_once"].values()
        ]
        table.append([printable(need.function or "a call"), f"{need.memory_mb:,.0f}", *counts])
    width = max(len(cells[0]) for cells in table)
    return [
        *lines,
        "",
        *(cells[0].ljust(width) + "".join(cell.rjust(10) for cell in cells[1:]) for cells in table),
        "",
    ]


def _advice(most: int, device: str, needs: list[Need], loaded_mb: float) -> str:
    margin = f", and leave a {100 * MARGIN:.0f} % margin" if most > 1 else ""
    lines = [
        f"max_concurrent = {most}",
        f"That many of the largest fit on {device}{margin}. It is an estimate of memory alone: more calls at "
        "once are not always faster.",
    ]
    if loaded_mb:
        lines.append(
            f"The app has {loaded_mb:,.0f} MB of weights. What is in use now is taken to include them, so "
            "if it is not running and other programs are, fewer fit."
        )
    lines += [
        f"{printable(need.function or '')} reserves {need.reserved_mb:,g} MB, so fewer may be let in."
        for need in needs
        if need.reserved_mb and most > 1 and need.reserved_mb > max(other.memory_mb for other in needs)
    ]
    return "\n".join(lines)
