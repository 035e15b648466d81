"""Extracts a few numeric features from a call's arguments. The dashboard calls them figures.

Feature names are built from parameter names, so they never contain a visitor's text.
"""

from __future__ import annotations

import itertools
import json
import math
import numbers
import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

from ..core import uploads

Features = dict[str, float]

MAX_FEATURES = 24
"""The maximum number of features per call."""
_MAX_VALUE = 1e30
_MAX_ITEMS_SAMPLED = 32
"""About how many items of one argument are sampled. The other items are assumed to be similar."""
_MAX_DEPTH = 4

to_json = json.JSONEncoder(separators=(",", ":")).encode
"""Returns features in the form in which they are stored."""


def extract(arguments: Mapping[str, Any]) -> Features:
    """Return the features of the arguments, such as `steps` or `len(prompt)`.

    A value such as `None` gives no feature. The model treats a missing feature as 0.
    """
    features: Features = {}
    for name, value in arguments.items():
        if isinstance(value, numbers.Real) or _is_numpy_bool(value):
            if value == value:  # This is false for NaN.
                features[name] = float(max(-_MAX_VALUE, min(_MAX_VALUE, value)))
        elif (seconds := _audio_seconds(value)) is not None:
            features[f"seconds({name})"] = seconds
        elif isinstance(value, list | tuple | dict | set | frozenset):
            features[f"len({name})"] = len(value)
            features |= extract({f"{name}[{position}]": number for position, number in _numbers_in(value)})
            if size := _nested_size(value, _MAX_ITEMS_SAMPLED, _MAX_DEPTH):
                features[f"size({name})"] = size
        elif (measured := _measure(value)) is not None:
            features[f"{measured[0]}({name})"] = measured[1]
    return dict(itertools.islice(features.items(), MAX_FEATURES))


def _numbers_in(value: Collection[Any]) -> list[tuple[int, Any]]:
    """Return the position and value of each number in a short collection, such as `(width, height)`.

    A longer list is skipped, because its numbers could be the tokens of a visitor's prompt, which must not be
    stored.
    """
    if isinstance(value, set | frozenset) or len(value) > (12 if isinstance(value, dict) else 3):
        return []
    items = value.values() if isinstance(value, dict) else value
    return [(position, item) for position, item in enumerate(items) if isinstance(item, int | float)]


def _is_numpy_bool(value: Any) -> bool:
    """Return whether the value is a NumPy bool, which is not a `numbers.Real`."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.bool_)


def _audio_seconds(value: Any) -> float | None:
    """Return the length of Gradio audio, a `(sample_rate, array)` tuple, or `None` for any other value."""
    if type(value) is not tuple or len(value) != 2 or not isinstance(value[0], numbers.Integral):
        return None
    rate, shape = int(value[0]), _shape(value[1])
    return max(shape) / rate if shape and rate > 0 else None


def _shape(value: Any) -> tuple[int, ...] | None:
    """Return the shape of an array or a tensor, or `None` for any other value.

    It looks for `shape` on the class, because objects such as `gr.Request` create instance attributes on
    demand.
    """
    try:
        shape = value.shape if hasattr(type(value), "shape") else None
    except Exception:  # For example, a weight that ZeroGPU has offloaded raises here.
        return None
    return shape if isinstance(shape, tuple) and all(isinstance(side, int) for side in shape) else None


def _measure(value: Any) -> tuple[str, float] | None:
    """Return the kind of size and the size of a file, text, image or array, as in `("pixels", 4096)`."""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and uploads.is_upload(value)):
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


def _nested_size(value: Any, max_items: int, depth: int) -> float:
    """Estimate the total characters, pixels, elements or bytes in a nested value, by sampling its items."""
    if not isinstance(value, list | tuple | dict | set | frozenset):
        return (_measure(value) or ("", 0))[1]
    if not value or not depth:
        return 0
    items: Collection[Any] = value.values() if isinstance(value, dict) else value
    max_items = max(max_items, 4)  # Read every field of a chat message, even in a long chat.
    step = math.ceil(len(items) / (min(max_items, 8) if isinstance(value, list) else max_items))
    sample = value[::-step] if isinstance(value, list | tuple) else list(itertools.islice(items, max_items))
    return (
        sum(_nested_size(item, max_items // len(sample), depth - 1) for item in sample)
        * len(items)
        / len(sample)
    )
