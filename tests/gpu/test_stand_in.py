"""The stand-in behaves as a card does in the ways that other tests rely on."""

import subprocess
import sys

import pytest
from support.cuda import stand_in
from support.processes import environment, python
from support.work import MB, vram

from gpu_dash.devices import nvml

pytestmark = pytest.mark.gpu
only_on_the_stand_in = pytest.mark.skipif(not stand_in.is_active(), reason="a real card has other users")


@only_on_the_stand_in
def test_each_card_has_its_own_memory_and_cuda_and_nvml_agree_on_it(torch):
    devices = range(torch.cuda.device_count())
    before = [torch.cuda.mem_get_info(index)[0] / MB for index in devices]
    held = vram(torch, 1000, devices[-1])
    after = [torch.cuda.mem_get_info(index)[0] / MB for index in devices]

    assert after == [*before[:-1], before[-1] - len(held) / MB]
    assert [card.free_mb for card in nvml.visible_gpus()] == after
    assert len({card.uuid for card in nvml.visible_gpus()}) == len(devices)


@only_on_the_stand_in
def test_another_process_takes_memory_until_it_is_killed(torch):
    before = torch.cuda.mem_get_info()[0]
    source = "import torch; held = torch.empty(2**30, device='cuda'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], env=environment(), **pipes) as other:
        other.stdout.readline()
        taken_mb = (before - torch.cuda.mem_get_info()[0]) / MB
        assert taken_mb == dict(nvml.visible_gpus()[0].processes)[other.pid] >= 4096
        other.kill()

    assert torch.cuda.mem_get_info()[0] == before


@only_on_the_stand_in
def test_running_out_is_an_nvml_assertion_only_on_a_mig_slice(torch):
    free_mb, before = torch.cuda.mem_get_info()[0] // MB, torch.cuda.memory_stats()["num_ooms"]
    with pytest.raises(
        RuntimeError, match="NVML_SUCCESS" if stand_in.is_mig() else "out of memory"
    ) as caught:
        vram(torch, free_mb + 2)

    counted = torch.cuda.memory_stats()["num_ooms"] > before
    assert counted == isinstance(caught.value, torch.OutOfMemoryError) == (not stand_in.is_mig())
    assert vram(torch, free_mb).is_cuda
    torch.cuda.empty_cache()


def test_expandable_segments_keep_values_and_a_broken_context_stays_broken():
    python(
        """
        import pytest, torch
        from support.cuda import stand_in
        values = torch.arange(2**22)
        assert values.cuda().cpu().equal(values)
        assert torch.cuda.memory_snapshot()[0]["is_expandable"]
        stand_in.break_context()
        for work in (torch.cuda.synchronize, values.cuda, torch.cuda.mem_get_info, torch.cuda.synchronize):
            with pytest.raises(RuntimeError, match="device-side assert"):
                work()
        """,
        PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
    )
