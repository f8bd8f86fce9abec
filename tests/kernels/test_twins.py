"""The Triton kernels, interpreted and on the GPU, against their torch twins."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kernels.scenarios import PROBES, SCENARIOS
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


@pytest.fixture
def kernels(request, device):
    """Gives the result of a scenario or probe through the Triton kernels."""
    if device == "cpu":
        return request.getfixturevalue("interpreted").__getitem__
    return lambda name: (SCENARIOS | PROBES)[name](device)


@pytest.mark.parametrize("name", SCENARIOS)
def test_kernels_match_their_twins(kernels, name):
    actual, expected = kernels(name), SCENARIOS[name]("cpu")
    assert actual["counts"] == expected["counts"]
    assert_close(actual["values"], expected["values"], TOLERANCES.get(name, 2e-5))


def test_unordered_offsets_are_reported_and_stay_in_range(kernels):
    assert list(kernels("unordered offsets")) == ["t0", "t1", "t2"]


def test_an_access_out_of_range_is_stopped_and_named(kernels):
    message, beyond = kernels("overrun")
    assert "kernel pool" in message and "of out," in message
    assert not beyond.any()
