"""Turns a call's arguments into plain data and back, so that a failed call can run again. Nothing is pickled.

A number, a text, `None` and a list are JSON as they are. Any other value is an object whose key `is` names
its kind. The bytes of a file, an array or an image are kept apart, as numbered attachments.
"""

from __future__ import annotations

import functools
import inspect
import io
import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...core import uploads
from ...core.source_files import is_app_file
from ...core.text import clip, without_tokens

MAX_BYTES = 48 * 2**20
"""The most that one call's arguments may take. It has room for the pixels of a 12-megapixel photo."""
_BYTES_PER_CHAR = 4
_BYTES_PER_VALUE = 1500
"""What each value counts toward `MAX_BYTES`, apart from its content. It bounds the time that a call loses."""
_MAX_DEPTH = 20
_MAX_SHOWN_CHARS = 2000
_MAX_SHOWN_ITEMS = 50

_SECRET_NAME = re.compile(
    r"(token|api[\W_]?key|(access|secret|private|openai)[\W_]?key|secret|passw(or)?d|authorization|credentials?"
    r"|cookies?|headers)$",
    re.IGNORECASE,
)
_MODEL_TOKEN_NAME = re.compile(
    r"(bos|eos|pad|sep|cls|mask|unk|special|stop|start|end|trigger|placeholder|image)_token"
)
"""The whole names that mean a token of a model's vocabulary. Any other `…_token` is taken for a secret."""
_MAX_NAME = 100


class _TooLarge(Exception):
    pass


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name[-_MAX_NAME:]) and not _MODEL_TOKEN_NAME.fullmatch(name))


class Encoder:
    """Copies arguments before their function can change them.

    An object that cannot be copied is noted by its name, if it is a global of one of the app's modules.
    """

    def __init__(self) -> None:
        self.attachments: list[bytes] = []
        self.size_bytes = 0

    def encode_argument(self, name: str, value: object) -> Any:
        attachments, size_bytes = len(self.attachments), self.size_bytes
        try:
            return self._encode_named(name, value, 0)
        except Exception as error:
            del self.attachments[attachments:]
            self.size_bytes = size_bytes
            if isinstance(error, _TooLarge):
                return {
                    "is": "lost",
                    "why": f"the arguments were over {MAX_BYTES // 2**20} MB, or nested too deeply",
                }
            return {"is": "lost", "why": f"it could not be copied ({type(error).__name__})"}

    def _encode_named(self, name: object, value: object, depth: int) -> Any:
        if isinstance(value, str | bytes | dict | list | tuple) and value and _is_secret(str(name)):
            return {"is": "secret"}
        return self._encode(value, depth)

    def _encode(self, value: Any, depth: int) -> Any:
        self._count(_BYTES_PER_VALUE if depth <= _MAX_DEPTH else MAX_BYTES)
        kind = type(value)
        if value is None or kind in (bool, float) or (kind is int and value.bit_length() < 4096):
            return value
        if isinstance(value, os.PathLike) or (isinstance(value, str) and uploads.is_upload(value)):
            return self._encode_path(value)
        if kind is str:
            self._count(_BYTES_PER_CHAR * len(value))
            return without_tokens(value)
        if kind in (list, tuple, set):
            items = [self._encode(item, depth + 1) for item in value]
            return items if kind is list else {"is": kind.__name__, "items": items}
        if kind is dict:
            pairs = [
                [self._encode(key, depth + 1), self._encode_named(key, item, depth + 1)]
                for key, item in value.items()
            ]
            return {"is": "dict", "items": pairs}
        if kind in (bytes, bytearray):
            return {"is": "bytes"} | self._attach(len(value), lambda: bytes(value))
        return self._encode_library_value(value) or self._encode_object(value)

    def _encode_object(self, value: object) -> dict[str, Any]:
        places = (
            [module, name]
            for module in _app_modules(len(sys.modules))
            for name, each in list(getattr(sys.modules.get(module), "__dict__", {}).items())
            if each is value
        )
        return {"is": "object", "type": type(value).__qualname__, "global": next(places, None)}

    def _encode_path(self, value: Any) -> dict[str, Any]:
        path, form = Path(os.fsdecode(value)), {"is_text": isinstance(value, str)}
        if path.is_file():
            return {"is": "file", "name": path.name} | form | self._attach_file(path)
        return {"is": "path", "name": str(path)} | form

    def _encode_library_value(self, value: Any) -> dict[str, Any] | None:
        numpy, torch, pillow = map(sys.modules.get, ("numpy", "torch", "PIL.Image"))
        if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
            form = {"is": "array", "dtype": value.dtype.str, "shape": value.shape}
            return (
                form
                | {"is_scalar": isinstance(value, numpy.generic)}
                | self._attach(value.nbytes, value.tobytes)
            )
        if torch and type(value) is torch.Tensor and value.device.type == "cpu":
            form = {"is": "tensor", "dtype": str(value.dtype).removeprefix("torch."), "shape": [*value.shape]}
            return form | self._attach(value.numel() * value.element_size(), lambda: _bytes_of_tensor(value))
        if pillow and isinstance(value, pillow.Image):
            if getattr(value, "tile", None):  # It has not been read yet. Reading it could change the call.
                path = Path(value.filename)
                return {"is": "image_file"} | self._attach_file(path) if path.is_file() else None
            form = {"is": "image", "mode": value.mode, "size": value.size}
            form |= self._attach(value.width * value.height * len(value.getbands()), value.tobytes)
            return form | {"palette": value.getpalette()}
        return None

    def _attach_file(self, path: Path) -> dict[str, Any]:
        size_bytes = path.stat().st_size
        with path.open("rb") as file:
            return self._attach(size_bytes, lambda: file.read(size_bytes))

    def _attach(self, size_bytes: int, read: Callable[[], bytes]) -> dict[str, Any]:
        self._count(size_bytes)
        self.attachments.append(read())
        return {"attachment": len(self.attachments) - 1, "bytes": size_bytes}

    def _count(self, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        if self.size_bytes > MAX_BYTES:
            raise _TooLarge


@functools.lru_cache(maxsize=1)
def _app_modules(module_count: int) -> list[str]:
    """Return the names of the app's own modules, the main one first. A new import changes `module_count`."""
    # A plain `getattr` would make a lazy module import itself.
    files = {
        name: inspect.getattr_static(each, "__file__", None) for name, each in sys.modules.copy().items()
    }
    return [
        "__main__",
        *(name for name, file in files.items() if isinstance(file, str) and is_app_file(file)),
    ]


def _bytes_of_tensor(tensor: Any) -> bytes:
    # NumPy has no bfloat16, so the tensor is first seen as bytes.
    return bytes(tensor.detach().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy().tobytes())


class _UploadPath(str):
    """The path of an upload. Like Gradio's, it also has itself as its `name`."""

    @property
    def name(self) -> str:
        return str(self)


def decode(value: Any, read: Callable[[int], bytes], folder: Path, stand_in: Callable[[Any], Any]) -> Any:
    """Return the argument that `value` stands for.

    `read` returns an attachment, and files are written under `folder`. `stand_in` is asked for each value
    that was not kept.
    """

    def rebuild(value: Any) -> Any:
        if not isinstance(value, dict):
            return [*map(rebuild, value)] if isinstance(value, list) else value
        kind = value["is"]
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(rebuild, value["items"]))
        if kind in _FROM_BYTES:
            return _FROM_BYTES[kind](value, read(value["attachment"]))
        if kind not in ("file", "path"):
            return stand_in(value)
        path = Path(value["name"])
        if kind == "file":
            path = folder / str(int(value["attachment"])) / path.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(read(value["attachment"]))
        return _UploadPath(path) if value["is_text"] else path

    return rebuild(value)


def _array_from(form: Mapping[str, Any], data: bytes) -> Any:
    import numpy

    array = numpy.frombuffer(data, form["dtype"]).reshape(form["shape"]).copy()
    return array[()] if form["is_scalar"] else array


def _tensor_from(form: Mapping[str, Any], data: bytes) -> Any:
    import torch

    dtype = getattr(torch, form["dtype"])
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(form["shape"]).clone()


def _image_from(form: Mapping[str, Any], data: bytes) -> Any:
    from PIL import Image

    image = Image.frombytes(form["mode"], tuple(form["size"]), data)
    if form["palette"]:
        image.putpalette(form["palette"])
    return image


def _open_image(form: Mapping[str, Any], data: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(data))


_COLLECTIONS: dict[str, Callable[[Any], Any]] = {"tuple": tuple, "set": set, "dict": dict}
_FROM_BYTES: dict[str, Callable[[Mapping[str, Any], bytes], Any]] = {
    "bytes": lambda _, data: data,
    "array": _array_from,
    "tensor": _tensor_from,
    "image": _image_from,
    "image_file": _open_image,
}
_DESCRIPTIONS = {
    "file": "<file {name}, {bytes:,} bytes>",
    "path": "{name}",
    "bytes": "<{bytes:,} bytes>",
    "array": "<array of shape {shape}>",
    "tensor": "<{dtype} tensor of shape {shape}>",
    "image": "<{mode} image of {size[0]} by {size[1]} pixels>",
    "image_file": "<image file, {bytes:,} bytes>",
    "object": "<{type}, not kept>",
    "secret": "<not kept, as it may be a secret>",
    "lost": "<not kept: {why}>",
}


def describe(value: Any) -> Any:
    """Return an encoded argument as short, strict JSON, for a person to read."""
    if isinstance(value, list):
        more = [f"<{len(value) - _MAX_SHOWN_ITEMS:,} more>"] if len(value) > _MAX_SHOWN_ITEMS else []
        return [*map(describe, value[:_MAX_SHOWN_ITEMS]), *more]
    if isinstance(value, str):
        return clip(value, _MAX_SHOWN_CHARS)
    if not isinstance(value, dict):
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value
    if value["is"] == "dict":
        return {str(describe(key)): describe(item) for key, item in value["items"][:_MAX_SHOWN_ITEMS]}
    if value["is"] in _COLLECTIONS:
        return describe(value["items"])
    if value.get("global"):
        return clip(f"<{value['type']}, the app's global {value['global'][1]}>")
    return clip(_DESCRIPTIONS.get(value["is"], "<a newer gpu_dash kept this>").format_map(value))
