"""A call's id, and the short id that its toast and its log line show."""

import itertools
import re

import gradio  # noqa: F401 - our errors are toasts only once Gradio is imported.
import pytest
from support.work import spin

from gpu_dash import TimeLimitExceeded
from gpu_dash.core import call_ids


def test_the_counter_wraps_and_the_process_keeps_its_digits(monkeypatch):
    monkeypatch.setattr(call_ids, "_counter", itertools.count(2**32 - 1))
    last, first = call_ids.new_id(), call_ids.new_id()
    assert re.fullmatch("f{8}[0-9a-f]{8}", last) and first == "0" * 8 + last[8:]
    assert call_ids.is_from_this_process(first)


@pytest.mark.everywhere
def test_the_toast_and_the_log_end_with_the_short_id(decorate, manager, caplog):
    with pytest.raises(TimeLimitExceeded) as raised:
        decorate(spin, time_limit=0.05)()
    (record,) = manager.recent_calls()
    ending = f" (call {record.id[:8]})"
    assert raised.value.message.endswith(ending) and record.error + ending in caplog.messages
    assert str(raised.value) == record.error
