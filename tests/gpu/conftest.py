import pytest
from support.cuda import stand_in


@pytest.fixture(scope="session", autouse=True)
def cuda_torch():
    """Give torch, or skip every test here if it has no device. On the stand-in, nothing may skip."""
    if stand_in.is_active():
        import torch
    else:
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
    return torch


@pytest.fixture(autouse=True)
def torch(cuda_torch):
    """Give torch, with CUDA started and its cache empty."""
    cuda_torch.zeros(1, device="cuda")
    cuda_torch.cuda.empty_cache()
    return cuda_torch
