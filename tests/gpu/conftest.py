import pytest
from support.cuda import stand_in


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernels") and stand_in.is_active():
        pytest.skip("the stand-in CUDA runtime runs no kernels")


@pytest.fixture(autouse=True)
def torch():
    """Give torch, with CUDA started and its cache empty. On the stand-in, a missing device is a failure."""
    if stand_in.is_active():
        import torch
    else:
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
    torch.zeros(1, device="cuda")
    torch.cuda.empty_cache()
    return torch
