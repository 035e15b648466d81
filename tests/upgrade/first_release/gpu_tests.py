"""A Space's own tests, written for the first release's pytest plugin."""

import pytest


@pytest.mark.vram(2)
def test_small():
    pass


@pytest.mark.vram(20)
def test_large(gpu_device):
    assert gpu_device == "cuda:1"


@pytest.mark.vram(30)
def test_left_out():
    raise AssertionError("--max-vram-gib should have left this test out.")
