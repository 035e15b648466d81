"""The self-test's checks of the archive and the webhook."""

from __future__ import annotations

import os
import secrets
import time

from ...history.archive import files
from ..engine import Engine
from .report import Result


def archive(engine: Engine) -> Result:
    """Sync the history, and then write, list, read and delete a file, as the archive does with its own."""
    if engine.settings.disable:
        return Result("skipped", "The setting disable is on.")
    if (archiver := engine.history.archiver) is None:
        return Result("skipped", "GPU_DASH_ARCHIVE_DIR is not set.")
    began = time.monotonic()
    if problem := archiver.send_now():
        return Result("failed", problem)
    path, data = archiver.folder / f"self-test-{secrets.token_hex(8)}", os.urandom(4096)
    files.write_new(path, data)
    try:
        is_intact = path.name in os.listdir(archiver.folder) and path.read_bytes() == data
    finally:
        path.unlink()
    if not is_intact:
        return Result("failed", "A file that was just written is not listed, or reads differently.")
    if not archiver.is_mounted:
        return Result("failed", "The folder works, but it is not on a mounted bucket, so a restart wipes it.")
    done = f"History was sent, and a file was written, read and deleted, in {time.monotonic() - began:.2f} s."
    return Result("passed", " ".join([done, *archiver.warnings]))


def webhook(engine: Engine) -> Result:
    if engine.settings.disable:
        return Result("skipped", "The setting disable is on.")
    if engine.outbox is None:
        return Result("skipped", "GPU_DASH_WEBHOOK_URL is not set.")
    delivery = engine.outbox.send_test(engine.verdict().word)
    return Result("passed" if delivery.has_arrived else "failed", delivery.describe())
