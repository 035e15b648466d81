import json
import subprocess

import pytest
from support.machine import Gpu
from support.processes import ROOT, python

from gpu_dash.devices import cgroups

GB = 2**30


@pytest.fixture
def driver(machine):
    """Three unequal cards, of which the last forbids reading its memory, and one MIG slice."""
    machine.has(
        Gpu("GPU-aaaa-1111", "Small", 8192, 1024, sensors=2),
        Gpu("GPU-bbbb-2222", "Large", 49152, 2048, sensors=1),
        Gpu("GPU-bbcc-3333", "Sealed", 0),
        Gpu("MIG-dddd-4444", "Slice", 10240),
    )


def test_every_form_of_cuda_visible_devices(driver):
    cases = {
        "": [],
        "1": ["Large"],
        "2, 0": ["Sealed", "Small"],
        "0,7,1": ["Small"],
        "-1": [],
        "0,0": [],
        "GPU-bbbb-2222,GPU-aa": ["Large", "Small"],
        "GPU-bb": [],
        "MIG-dddd-4444": ["Slice"],
        "MIG-none": [],
    }
    output = python(
        f"""
        import json, os
        from gpu_dash.devices import nvml
        seen = {{}}
        for os.environ["CUDA_VISIBLE_DEVICES"] in {list(cases)!r}:
            seen[os.environ["CUDA_VISIBLE_DEVICES"]] = [card.name for card in nvml.visible_gpus()]
        print(json.dumps(seen))
        """,
    )
    assert json.loads(output) == cases


def test_the_tab_and_the_metrics_show_the_sensors_that_a_card_has(driver):
    python(
        """
        import re, sys
        sys.modules["torch"] = None
        from gpu_dash import get_gpu_manager
        from gpu_dash.dashboard import live, prometheus, sources
        engine = get_gpu_manager()._engine
        small, large, sealed = live.devices(sources.RunningApp(engine)).split("<h3>")[1:4]
        assert "37 % busy · 54 °C · 72 W · 8,192 MB in all" in small
        assert re.search("other processes <b>1,024 MB.*free <b>7,168 MB", small)
        assert "<small>54 °C · 48.0 GB" in large and "<small>size unknown" in sealed and "free" not in sealed
        watts = re.findall(r"power_watts{.*", prometheus.metrics_for(engine).text().decode())
        assert watts == ['power_watts{device="cuda:0"} 71.5']
        """,
    )


def test_cards_are_read_and_blocks_placed_without_starting_cuda(driver):
    python(
        """
        import sys
        from types import SimpleNamespace as Names
        # A CUDA build of torch on which any other call is an error.
        sys.modules["torch"] = Names(version=Names(cuda="12.8"), cuda=Names(is_initialized=lambda: False))
        from gpu_dash import GPUResourceManager
        manager = GPUResourceManager()
        assert manager.get_device_string() == "cuda:0" and manager.get_statistics()["gpu_enabled"]
        assert [(r.device, r.name, r.total_mb, r.used_mb) for r in manager._engine.readings()[:3]] == [
            ("cuda:0", "Small", 8192, 1024),
            ("cuda:1", "Large", 49152, 2048),
            ("cuda:2", "Sealed", None, None),
        ]
        del sys.modules["torch"]
        with manager.acquire_resources(memory_required=4000) as context:
            assert (context.device, context.device_id) == ("cuda:1", 1)
        """,
        CUDA_VISIBLE_DEVICES="0,1,2",
    )


def test_a_block_falls_back_to_the_cpu_when_no_card_has_room(driver):
    python(
        """
        import sys
        sys.modules["torch"] = None
        from gpu_dash import GPUResourceManager
        manager = GPUResourceManager()
        for megabytes, device in [(7000, "cuda:0"), (7500, "cpu")]:
            with manager.acquire_resources(memory_required=megabytes, wait=0.05) as context:
                assert context.device == device
        assert [r.fallback_reason for r in manager.recent_calls()] == ["busy", None]
        """,
        CUDA_VISIBLE_DEVICES="0",
    )


def test_cards_are_matched_to_cudas_order_by_uuid(driver):
    python(
        """
        import sys
        from support.machine import torch_that_sees
        from gpu_dash.devices.inventory import read_gpus
        sys.modules["torch"] = torch_that_sees("bbbb-2222", 49152)
        assert [(r.device, r.name) for r in read_gpus()] == [("cuda:0", "Large")]
        """,
        CUDA_VISIBLE_DEVICES="0,1",
    )


def test_a_cpu_build_of_torch_means_the_cpu_whatever_cards_there_are(driver):
    python(
        """
        import sys
        from types import SimpleNamespace as Names
        sys.modules["torch"] = Names(version=Names(cuda=None))
        from gpu_dash import get_gpu_manager
        assert get_gpu_manager().get_device_string() == "cpu"
        """,
    )


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/app",
            {
                "pod/app/memory.max": "max",
                "pod/memory.max": 4 * GB,
                "pod/memory.current": 3 * GB,
                "pod/memory.stat": f"anon 1\ninactive_file {GB}\nactive_file {GB}",
            },
        ),
        (
            "5:cpu:/other\n4:memory:/seen/from/the/host",
            {
                "memory/memory.limit_in_bytes": 4 * GB,
                "memory/memory.usage_in_bytes": 3 * GB,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GB}",
            },
        ),
    ],
)
def test_the_containers_limit_is_read_and_page_cache_counts_as_free(tmp_path, membership, files):
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    assert [(group.limit, group.free()) for group in cgroups.find_limits(tmp_path)] == [(4 * GB, 3 * GB)]


@pytest.mark.parametrize(
    ("function", "lost"),
    [
        ("nvmlDeviceGetComputeRunningProcesses_v3", {"processes": []}),
        ("nvmlDeviceGetTemperature", {"celsius": None}),
        ("nvmlDeviceGetPowerUsage", {"watts": None}),
        ("nvmlDeviceGetUtilizationRates", {"busy_percent": None}),
        ("nvmlDeviceGetCudaComputeCapability", {"capability": None}),
        ("nvmlDeviceGetName", {"name": "GPU"}),
    ],
)
def test_a_function_that_the_driver_lacks_costs_one_field(machine, tmp_path, function, lost):
    machine.has(Gpu("GPU-aaaa-1111", "Small", 8192, 1024, sensors=2, pid=4_000_000, process_mb=500))
    (older := tmp_path / "older").mkdir()
    build = ["cc", "-shared", "-fPIC", f"-D{function}=absent", "-o", older / "libnvidia-ml.so.1"]
    subprocess.run([*build, ROOT / "tests/support/nvml.c"], check=True)
    read = """
        import json
        from gpu_dash.devices import nvml
        print(json.dumps(vars(nvml.visible_gpus()[0])))
    """
    whole = json.loads(python(read))

    assert json.loads(python(read, LD_LIBRARY_PATH=str(older))) == whole | lost != whole
    done = machine.run("run", "--memory-mb", 100, "--", "echo", "ran", LD_LIBRARY_PATH=str(older))
    assert (done.returncode, done.stdout) == (0, "ran\n")
