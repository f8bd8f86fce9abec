"""Each Triton operation alone, interpreted and on the GPU, against its torch twin."""

import pytest

from tests.kernels.operations import CASES, recorded, replay
from tests.kernels.support import run_interpreted
from tests.support import assert_close

ONE_INTERPRETER = [pytest.mark.slow, pytest.mark.xdist_group("interpreted operations")]
DEVICES = [pytest.param("cpu", marks=ONE_INTERPRETER), pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    return run_interpreted("tests.kernels.operations", tmp_path_factory.mktemp("interpreted"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant, operation", CASES)
def test_an_operation_matches_its_twin(request, device, variant, operation):
    if device == "cpu":
        outcomes = request.getfixturevalue("interpreted")[variant, operation]
    else:
        outcomes = replay(variant, operation, device)
    twins = [call.outcome for call in recorded(variant) if call.operation == operation]
    assert twins
    for actual, expected in zip(outcomes, twins, strict=True):
        # A twin's list is as long as it needs to be, and Triton's as long as it might need to be.
        pairs = zip(actual["result"], expected["result"], strict=True)
        trimmed = [ours[: len(twin)] for ours, twin in pairs]
        assert_close(actual | {"result": trimmed}, expected, 2e-5)


def test_the_recording_evicts_dirty_rows_and_moves_rows_late():
    for variant in ("pooled", "unpooled"):
        jobs = [call.arguments[1] for call in recorded(variant) if call.operation == "transfer"]
        no_key = recorded(variant)[0].arguments[0].layout.no_key
        assert any((job.loaded != no_key).any() for job in jobs if job.is_late)
        early = [job for job in jobs if job.slots is not None and not job.is_late]
        assert any((job.evicted != no_key).any() for job in early)
