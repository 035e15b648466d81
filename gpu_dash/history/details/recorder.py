"""Holds the detail of finished calls until the history thread writes it."""

from __future__ import annotations

import logging
import zlib
from collections import deque
from pathlib import Path

from ...core.profile import Profile, SharedProfile
from ...core.records import CAUSED_BY_VISITOR, TURNED_AWAY, CallRecord
from ...core.text import storable, without_terminal_codes, without_tokens
from ..database import Database
from ..latest import Latest
from . import input_files, table
from .input_files import Inputs

_BUFFER_SIZE = 2 * table.LATEST_CALLS
_FAILED_OUTPUTS = 500
_MAX_WAITING_INPUT_BYTES = 64 * 2**20
NOT_REPLAYED = frozenset(("ok", *CAUSED_BY_VISITOR, *TURNED_AWAY))

log = logging.getLogger("gpu_dash")


class DetailRecorder:
    """The `add` methods take no lock, and do no work that could delay a call."""

    def __init__(self, inputs_folder: Path, stores_output: bool) -> None:
        self.inputs_folder = inputs_folder
        self._stores_output = stores_output
        self._unwritten: deque[tuple[CallRecord, SharedProfile | None, str | None]] = deque(
            maxlen=_BUFFER_SIZE
        )
        self._unwritten_inputs: deque[tuple[CallRecord, Inputs]] = deque(maxlen=input_files.MAX_CALLS)
        self._outputs = Latest[str](table.LATEST_CALLS)
        self._failed_outputs = Latest[str](_FAILED_OUTPUTS)
        self._has_warned = False

    def add(self, record: CallRecord, profile: SharedProfile | None, output: str | None) -> None:
        if output:
            self._outputs.put(record.id, output)
            if record.outcome != "ok":
                self._failed_outputs.put(record.id, output)
        stored_output = output if self._stores_output else None
        if profile is not None or stored_output:
            self._unwritten.append((record, profile, stored_output))

    def add_inputs(self, record: CallRecord, inputs: Inputs) -> None:
        """Keep a call's arguments, if it failed in a way that running it again could explain."""
        if record.outcome not in NOT_REPLAYED:
            waiting_bytes = sum(waiting.size_bytes for _, waiting in self._unwritten_inputs.copy())
            if waiting_bytes < _MAX_WAITING_INPUT_BYTES:
                self._unwritten_inputs.append((record, inputs))

    def output_of(self, call_id: str) -> str | None:
        """Return what a call of this process printed, if that is still in memory."""
        return _plain(self._outputs.get(call_id) or self._failed_outputs.get(call_id))

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    def write(self, database: Database) -> None:
        """Store the waiting profiles. If that raises, they keep waiting."""
        finished = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        rows = []
        for each in finished:
            try:
                rows.append(_row(*each))
            except Exception:  # It must not hold up the others.
                log.debug("A call's profile could not be serialized.", exc_info=True)
        try:
            table.add(database, rows)
        except Exception:
            self._unwritten.extendleft(reversed(finished))
            raise

    def write_inputs(self, max_history_bytes: float) -> None:
        """Write the waiting arguments. Those that cannot be written are dropped, with one warning."""
        while self._unwritten_inputs:
            try:
                input_files.write(self.inputs_folder, *self._unwritten_inputs.popleft())
                input_files.prune(self.inputs_folder, 0, max_history_bytes)
            except Exception as error:
                if not self._has_warned:
                    self._has_warned = True
                    log.warning(
                        "A failed call's arguments cannot be kept in %s: %s", self.inputs_folder, error
                    )


def _row(record: CallRecord, profile: SharedProfile | None, output: str | None) -> table.Row:
    data = profile.to_json() if isinstance(profile, Profile) else profile
    facts = record.id, record.function, record.outcome, record.started_at, record.run_s
    return table.Row(*facts, _plain(output), data and zlib.compress(data))


def _plain(output: str | None) -> str | None:
    """Return output without tokens and terminal codes, as text that can be stored."""
    return output and storable(without_tokens(without_terminal_codes(output)))
