import pytest


@pytest.fixture(autouse=True)
def stopped_clock(clock):
    """Only `spend` moves the time, so a line's seconds are exact however slow the machine is."""
    clock.stop()
