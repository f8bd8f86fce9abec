"""Training through the Triton kernels, interpreted and on the GPU, against their torch twins."""

import pytest

from sharded_tbe._util import compat
from tests.kernels.scenarios import PROBES, SCENARIOS
from tests.kernels.support import run_interpreted
from tests.support import assert_close

TOLERANCES = {"fp16": 2e-3, "fp16, live numbers": 2e-3, "bf16": 2e-2}


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    return run_interpreted("tests.kernels.scenarios", tmp_path_factory.mktemp("interpreted"))


ONE_INTERPRETER = [pytest.mark.slow, pytest.mark.xdist_group("interpreted scenarios")]


@pytest.fixture(
    params=[pytest.param("cpu", marks=ONE_INTERPRETER), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def kernels(request):
    """Gives the result of a scenario or probe through the Triton kernels."""
    if request.param == "cpu":
        return request.getfixturevalue("interpreted").__getitem__
    return lambda name: (SCENARIOS | PROBES)[name]("cuda")


@pytest.mark.parametrize("name", SCENARIOS)
def test_kernels_match_their_twins(kernels, name):
    actual, expected = kernels(name), SCENARIOS[name]("cpu")
    assert actual["counts"] == expected["counts"]
    assert_close(actual["values"], expected["values"], TOLERANCES.get(name, 2e-5))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["lfu", "no pooling", "weighted"])
def test_tritons_ordinary_launch_gives_the_same_results(name, monkeypatch):
    expected = SCENARIOS[name]("cuda")
    monkeypatch.setattr(compat, "DIRECT_LAUNCH", False)
    actual = SCENARIOS[name]("cuda")
    assert actual["counts"] == expected["counts"]
    assert_close(actual["values"], expected["values"], 1e-6)


def test_unordered_offsets_are_reported_and_stay_in_range(kernels):
    assert list(kernels("unordered offsets")) == ["t0", "t1", "t2"]


def test_an_access_out_of_range_is_stopped_and_named(kernels):
    message, beyond = kernels("overrun")
    assert "kernel pool" in message and "of pooling.out," in message
    assert not beyond.any()
