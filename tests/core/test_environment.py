import pytest

from gpu_dash.core import environment


@pytest.mark.parametrize(
    ("variables", "label"),
    [
        ({}, "Local"),
        ({"SPACES_ZERO_GPU": "false"}, "Local"),
        ({"SPACE_ID": "owner/app"}, "Space"),
        ({"SPACE_ID": "owner/app", "SPACES_ZERO_GPU": "T"}, "ZeroGPU"),
        ({"SPACES_ZERO_GPU": "1", environment.EMULATOR_VARIABLE: "0"}, "ZeroGPU (emulated)"),
    ],
)
def test_the_environment_is_told_from_its_variables(monkeypatch, variables, label):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    assert environment.label() == label
