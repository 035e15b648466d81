"""The few numbers that stand for a call's arguments. They are all that is kept of them.

A figure's name is made from a parameter's, so no text of a visitor's is ever in it.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import os
import sys
import tempfile
from collections.abc import Collection, Mapping
from typing import Any

Figures = dict[str, float]

MOST = 24
_LARGEST = 1e30
_ITEMS_READ = 32
"""Of one argument. The rest are taken to be like those that were read."""
_DEPTH = 4


def extract(arguments: Mapping[str, Any]) -> Figures:
    """What is left out, such as `None`, counts as 0."""
    figures: Figures = {}
    for name, value in arguments.items():
        if isinstance(value, numbers.Real) or _is_scalar_array(value):
            if value == value:  # NaN is not.
                figures[name] = float(max(-_LARGEST, min(_LARGEST, value)))
        elif (seconds := _audio_seconds(value)) is not None:
            figures[f"seconds({name})"] = seconds
        elif isinstance(value, list | tuple | dict | set | frozenset):
            figures[f"len({name})"] = len(value)
            figures |= extract({f"{name}[{place}]": number for place, number in _numbers_in(value)})
            if size := _size(value, _ITEMS_READ, _DEPTH):
                figures[f"size({name})"] = size
        elif (measured := _measure(value)) is not None:
            figures[f"{measured[0]}({name})"] = measured[1]
    return dict(itertools.islice(figures.items(), MOST))


def _numbers_in(value: Collection[Any]) -> list[tuple[int, Any]]:
    """Of a size or a dict of options, by place. A longer list of numbers could be a prompt's tokens."""
    if isinstance(value, set | frozenset) or len(value) > (12 if isinstance(value, dict) else 3):
        return []
    items = value.values() if isinstance(value, dict) else value
    return [(place, item) for place, item in enumerate(items) if isinstance(item, int | float)]


def _is_scalar_array(value: Any) -> bool:
    """NumPy's flags are no `numbers.Real`."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.bool_)


def _audio_seconds(value: Any) -> float | None:
    """Gradio gives audio as its sample rate and an array."""
    if type(value) is not tuple or len(value) != 2 or not isinstance(value[0], numbers.Integral):
        return None
    rate, shape = int(value[0]), _shape(value[1])
    return max(shape) / rate if shape and rate > 0 else None


def _shape(value: Any) -> tuple[int, ...] | None:
    """It asks the class, since objects such as `gr.Request` make up attributes."""
    try:
        shape = value.shape if hasattr(type(value), "shape") else None
    except Exception:  # As a weight does that ZeroGPU has packed.
        return None
    return shape if isinstance(shape, tuple) and all(isinstance(side, int) for side in shape) else None


def _measure(value: Any) -> tuple[str, float] | None:
    if isinstance(value, os.PathLike) or (isinstance(value, str) and _is_upload(value)):
        try:
            return "bytes", os.stat(value).st_size
        except (OSError, ValueError):
            return None
    if isinstance(value, str | bytes | bytearray):
        return "len", len(value)
    image_class: Any = getattr(sys.modules.get("PIL.Image"), "Image", ())
    if isinstance(value, image_class):
        return "pixels", value.width * value.height
    shape = _shape(value)
    return None if shape is None else ("size", math.prod(shape))


def _is_upload(text: str) -> bool:
    """Any other text that looks like a path may be a visitor's, who must not have us look at the disk."""
    folder = _upload_folder(os.environ.get("GRADIO_TEMP_DIR"))
    return text.startswith(folder) and os.path.normpath(text) == text


@functools.cache
def _upload_folder(chosen: str | None) -> tuple[str, ...]:
    folder = chosen or os.path.join(tempfile.gettempdir(), "gradio")
    return tuple(os.path.join(spell(folder), "") for spell in (os.path.abspath, os.path.realpath))


def _size(value: Any, most: int, depth: int) -> float:
    """The characters, pixels, elements or bytes in it, however it is nested."""
    if not isinstance(value, list | tuple | dict | set | frozenset):
        return (_measure(value) or ("", 0))[1]
    if not value or not depth:
        return 0
    items: Collection[Any] = value.values() if isinstance(value, dict) else value
    most = max(most, 4)  # All of a chat message, however many there are.
    step = math.ceil(len(items) / (min(most, 8) if isinstance(value, list) else most))
    read = value[::-step] if isinstance(value, list | tuple) else list(itertools.islice(items, most))
    return sum(_size(item, most // len(read), depth - 1) for item in read) * len(items) / len(read)
