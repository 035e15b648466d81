"""Error messages stay in memory, and a call whose message is gone says why."""

import pytest
from support.history import archived, record

from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.core import call_ids
from gpu_dash.history import StoredCall
from gpu_dash.history.messages import Messages


def add(messages, error, outcome="error", chained_error=None, **fields):
    """Add a failure, and return its row as the store has it."""
    failed = record(call_ids.new_id(), outcome, error=error, **fields)
    messages.add(failed, chained_error)
    return StoredCall.from_record(failed)._replace(error=None)


def test_messages_are_restored_and_searched_with_their_causes():
    messages = Messages()
    first, second = add(messages, "Größe", chained_error="KeyError: 'Seed'"), add(messages, "bad seed")
    assert messages.restore(first) == first._replace(error="Größe", chained_error="KeyError: 'Seed'")
    assert messages.search("SEED") == [second.id, first.id]
    assert (messages.search("GRÖSSE"), messages.search("absent")) == ([first.id], [])
    assert Messages().restore(first) == first


@pytest.mark.parametrize(
    "outcome", ["rejected", "cancelled", "quota_exceeded", "queue_full", "busy", "no_gpu"]
)
def test_refusals_push_out_no_failure(outcome):
    messages = Messages()
    failures = [add(messages, "real") for _ in range(1000)]
    last = [add(messages, f"no {number}", outcome, function=str(number)) for number in range(3000)][-1]
    assert {messages.restore(call).error for call in failures} == {"real"}
    assert messages.restore(last).error == "no 2999"


@pytest.mark.parametrize(
    ("text", "fields"),
    [("prompt {}", {"error_type": "KeyError"}), ("prompt {}", {"traceback": "b.py"}), ("same", {})],
)
def test_a_frequent_failure_leaves_the_last_message_of_a_rare_one(text, fields):
    messages = Messages()
    rare = add(messages, "rare")
    first, *_ = [add(messages, text.format(number), **fields) for number in range(5000)]
    assert messages.restore(rare).error == "rare"
    assert messages.restore(first).error is None and len(messages.search("")) == 1001
    assert messages.why_gone(first).startswith("Newer failures")


def test_a_call_of_another_process_says_so():
    why = Messages().why_gone(StoredCall.from_record(record("0123456789abcdef", "error")))
    assert "before a restart or a replica" in why and "store_error_text" in why


@pytest.mark.parametrize("is_stored", [False, True])
def test_causes_reach_the_disk_only_with_store_error_text(is_stored, bucket):
    manager = GPUResourceManager(enable_gpu=False, settings=Settings(store_error_text=is_stored))

    @zerogpu_decorator(manager=manager)
    def work(prompt):
        raise ValueError("failed") from KeyError(prompt)

    with pytest.raises(ValueError):
        work("secret")
    history = manager._engine.history
    history.save()
    (stored,), (sent,) = history.store().latest_calls(9), archived(bucket)
    assert stored.chained_error == sent.chained_error == ("KeyError: 'secret'" if is_stored else None)
    assert history.messages.restore(stored).chained_error == "KeyError: 'secret'"
