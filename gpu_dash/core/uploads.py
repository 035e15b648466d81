"""Recognises the files that visitors upload through Gradio."""

from __future__ import annotations

import functools
import os
import tempfile


def is_upload(text: str) -> bool:
    """Return whether the text is a path inside Gradio's upload folder.

    Only those files are measured or copied. Any other path may have been typed by a visitor, who must not be
    able to probe the server's disk.
    """
    folder = _upload_prefixes(os.environ.get("GRADIO_TEMP_DIR"))
    return text.startswith(folder) and os.path.normpath(text) == text


@functools.cache
def _upload_prefixes(configured: str | None) -> tuple[str, ...]:
    """Return the path of Gradio's upload folder, both before and after resolving symlinks."""
    folder = configured or os.path.join(tempfile.gettempdir(), "gradio")
    return tuple(os.path.join(resolve(folder), "") for resolve in (os.path.abspath, os.path.realpath))
