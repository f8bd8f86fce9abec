"""The Triton kernels, interpreted and on the GPU, against their torch twins."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kernels.scenarios import SCENARIOS
from tests.support import assert_close

TOLERANCES = {"fp16": 2e-3, "bf16": 2e-2}


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    """Triton reads TRITON_INTERPRET on import, so this takes a process of its own."""
    path = tmp_path_factory.mktemp("interpreted") / "results.pt"
    subprocess.run(
        [sys.executable, "-m", "tests.kernels.scenarios", path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        check=True,
    )
    return torch.load(path)


def assert_matches_twins(name, actual):
    expected = SCENARIOS[name]("cpu")
    assert actual["counts"] == expected["counts"]
    assert_close(actual["values"], expected["values"], TOLERANCES.get(name, 2e-5))


@pytest.mark.parametrize("name", SCENARIOS)
def test_interpreted_kernels(name, interpreted):
    assert_matches_twins(name, interpreted[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCENARIOS)
def test_compiled_kernels(name):
    assert_matches_twins(name, SCENARIOS[name]("cuda"))
