"""Finds the tensors among the arguments that torch hands to a mode. The app has already imported torch."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any


def tensors_in(values: Iterable[object]) -> list[Any]:
    """Return the tensors among these values, and in the lists and tuples among them."""
    found, tensor_type = [], sys.modules["torch"].Tensor
    for value in values:
        if isinstance(value, tensor_type):
            found.append(value)
        elif isinstance(value, tuple | list) and not _is_long_list_of_numbers(value):
            found += tensors_in(value)
    return found


def _is_long_list_of_numbers(values: Any) -> bool:
    return len(values) > 64 and isinstance(values[0], int | float)
