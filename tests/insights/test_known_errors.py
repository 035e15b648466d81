"""Each known error is recognised by its real text, and gets its own cure in the tab, the log and `show`."""

import errno
import multiprocessing
import re
from contextlib import suppress

import pytest
from support.processes import EMULATE, NO_TORCH, ROOT, python
from support.profiles import command, explained
from support.stats import draw, words

from gpu_dash import zerogpu_decorator
from gpu_dash.insights import cures
from gpu_dash.insights.known_errors import KNOWN_ERRORS, find_in

# The texts that cannot be raised for real without a GPU, a Space or an old release.
TEXTS = {
    "device_side_assert": "AcceleratorError: CUDA error: device-side assert triggered",
    "illegal_memory_access": "RuntimeError: CUDA error: an illegal memory access was encountered",
    "flash_attention_3": "CUDA error (flash_fwd_launch_template.h:175): no kernel image is available",
    "no_kernel_image": "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    "nvml_assertion": "RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at CUDACachingAllocator.cpp",
    "mixed_devices": "Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor)",
    "mixed_dtypes": "Input type (torch.cuda.FloatTensor) and bias type (c10::Half) should be the same",
    "cuda_tensor_to_numpy": "TypeError: can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu()",
    "cuda_in_web_process": "RuntimeError: Low-level CUDA init (`torch._C._cuda_init`) reached.",
    "cuda_before_import": "RuntimeError: CUDA has been initialized before importing the `spaces` package.",
    "cuda_before_fork": "RuntimeError: Cannot re-initialize CUDA in forked subprocess.",
    "no_cuda": "AssertionError: Torch not compiled with CUDA enabled",
    "daemonic_worker": "AssertionError: daemonic processes are not allowed to have children",
    "select_data": "Unpicklable: Argument event (SelectData) of pick cannot be pickled",
    "disk_full": "OSError: [Errno 28] No space left on device",
    "gated_model": "OSError: You are trying to access a gated repo.",
    "model_not_found": "OSError: a/b is not a local folder and is not a valid model identifier",
    "weights_only": "UnpicklingError: Weights only load failed.",
    "flash_attention_missing": "ImportError: cannot import name 'flash_attn_varlen_func' from 'flash_attn'",
    "binary_mismatch": "ImportError: selective_scan_cuda.so: undefined symbol: _ZN3c104cuda9SetDeviceEi",
    "torch_downgraded": "ImportError: cannot import name 'is_traceable_wrapper_subclass' from 'torch.utils'",
    "old_gradio": "ImportError: cannot import name 'HfFolder' from 'huggingface_hub'",
    "pkg_resources": "ModuleNotFoundError: No module named 'pkg_resources'",
    "hf_token_argument": "TypeError: Client.__init__() got an unexpected keyword argument 'hf_token'",
    "no_gpu_function": "No @spaces.GPU function detected during startup",
    "unsupported_torch": "torch version in requirements.txt is not compatible with ZeroGPU",
    "dependency_conflict": "ERROR: ResolutionImpossible: for help visit pip's docs",
    "startup_timeout": "Launch timed out, workload was not healthy after 30 min",
}


def test_every_pattern_finds_its_own_text_and_every_error_has_its_own_words_and_a_row_in_the_docs():
    assert {slug: find_in(text).slug for slug, text in TEXTS.items()} == {
        slug: slug for slug, error in KNOWN_ERRORS.items() if error.pattern
    }
    assert len({(error.cause, error.cure) for error in KNOWN_ERRORS.values()}) == len(KNOWN_ERRORS)
    listed = (ROOT / "docs/failures.md").read_text().partition("## Known errors")[2].partition("\n## ")[0]
    assert set(KNOWN_ERRORS) <= set(re.findall(r"`(\w+)`", listed))
    assert find_in("RuntimeError: expected scalar type Long but found Float") is None
    assert find_in("ValueError: The prompt is too long for this device.") is None


@pytest.mark.torch
def test_torchs_own_errors_are_recognised(manager):
    torch = pytest.importorskip("torch")
    torch.save(re.compile(""), "objects.pt")
    half, whole = torch.ones(1, 2, 2, 2).bfloat16(), torch.ones(1, 2, 2, 2)
    mistakes = [
        ("mixed_dtypes", lambda: torch.nn.Linear(2, 2)(half)),
        ("mixed_dtypes", lambda: torch.nn.Conv2d(2, 2, 1)(half)),
        ("mixed_dtypes", lambda: half @ whole),
        ("weights_only", lambda: torch.load("objects.pt")),
    ]
    for _, mistake in mistakes:
        with pytest.raises(Exception):  # noqa: B017
            zerogpu_decorator(mistake)()
    assert [record.cause for record in manager.recent_calls()][::-1] == [slug for slug, _ in mistakes]


@pytest.mark.everywhere
def test_the_tab_the_log_and_show_give_the_same_cure(decorate, manager, runner, logged_here, caplog, capsys):
    @decorate
    def save(is_full):
        try:
            raise OSError(errno.ENOSPC if is_full else errno.EIO, "No space left on device" * is_full)
        except OSError as error:
            raise RuntimeError("The image could not be saved.") from error

    for is_full in (False, True, True):
        with suppress(Exception):
            save(is_full)
    latest, _, other = manager.recent_calls()
    cure = KNOWN_ERRORS["disk_full"].cure

    assert (latest.cause, other.cause) == ("disk_full", None)
    page = words(draw(manager, "page=failures")["page"])
    assert page.count(cure) == 1 and page.count(cures.TO_TRY["error"]) == 1  # One line, and two groups.
    assert "disk_full" not in draw(manager, "page=failures", token="")["page"]
    assert cure in words(draw(manager, f"call={latest.id}")["page"])
    assert sum(cure in message for message in caplog.messages) == 1
    status, shown = command(capsys, "show", latest.id, "--json", *["--emulated"] * (runner == "zerogpu"))
    assert (status, shown["call"]["cause"]) == (0, "disk_full") and cure in shown["cure"]


def test_only_an_error_that_suggests_bad_input_is_told_to_use_check():
    assert "check=" in cures.what_to_try("error", "ValueError")
    assert "check=" not in cures.what_to_try("error", "KeyError")
    assert cures.what_to_try("error", "KeyError", "from_a_later_version") == cures.TO_TRY["error"]


@pytest.mark.zerogpu
def test_a_worker_that_starts_a_process(manager):
    with suppress(Exception):
        zerogpu_decorator(lambda: multiprocessing.Process(target=int).start())()
    assert explained(manager).call.cause == "daemonic_worker"


def test_a_quota_refusal_keeps_the_seconds_that_were_left():
    printed = python(
        """
        import contextlib, gradio as gr, gradio_client
        from gpu_dash import get_gpu_manager, zerogpu_decorator
        from support.stats import draw, words

        demo = gr.Interface(zerogpu_decorator(lambda text: text, duration=40), "text", "text", api_name="run")
        url = demo.launch(prevent_thread_lock=True, quiet=True)[1]
        with contextlib.suppress(Exception):
            gradio_client.Client(url, verbose=False).predict("", api_name="/run")
        print(words(draw(get_gpu_manager(), f"call={get_gpu_manager().recent_calls()[0].id}")["page"]))
        """,
        runner=[*EMULATE, "--cold-start=0", "--quota=25"],
        **NO_TORCH,
    )
    assert "quota exceeded" in printed and "Quota left 25 s" in printed
