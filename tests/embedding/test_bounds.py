"""Bad ids and offsets: what each mode does, and that none touches memory it should not."""

import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.reference import Reference, check_training
from tests.support import (
    DIMS,
    Batch,
    assert_close,
    assert_same,
    batch_of,
    make_module,
    random_batch,
    snapshot,
)

BAD_IDS = [[5, 97], [-2, 2**32 + 1], [1], [149], [2**63 - 1, 6], [-(2**63)]]
BAD_OFFSETS = {
    "negative": [0, -5, 2, 3, 4, 5, 6],
    "decreasing": [0, 4, 2, 3, 1, 5, 6],
    "past the end": [0, 1, 2, 3, 2**40, 5, 6],
    "last too large": [0, 1, 2, 3, 4, 5, 99],
    "last too small": [0, 1, 2, 3, 4, 4, 4],
    "first not zero": [2, 2, 2, 3, 4, 5, 6],
}


@pytest.mark.parametrize("placement", ["hbm", "mixed"])
@pytest.mark.parametrize("mode", ["warning", "ignore"])
@pytest.mark.parametrize("sizes", [None, [[1, 1], [0, 2], [2, 0]]], ids=["fixed", "vbe"])
def test_a_bad_id_is_row_zero(device, placement, mode, sizes):
    tbe = make_module(device, placement, bounds_check=mode)
    original = batch_of(BAD_IDS)
    batch = Batch(original.indices, original.offsets, sizes=sizes).to(device)
    batch.prefetch(tbe)
    check_training(tbe, [batch] * 2)
    assert_same([batch.indices, batch.offsets], [original.indices, original.offsets])
    assert tbe.bounds_errors() == ({"t0": 6, "t2": 4} if mode == "warning" else {})


@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_bad_ids_are_counted_without_gradients(device, pooling):
    dims = [8] * 3 if pooling == "none" else DIMS
    tbe, batch = make_module(device, pooling=pooling, dims=dims), batch_of(BAD_IDS, device)
    with torch.no_grad():
        assert_close(batch.forward(tbe), batch.forward(Reference(tbe, pooling)))
    assert tbe.bounds_errors() == {"t0": 3, "t2": 2}


def test_warnings_name_the_table_unasked_and_do_not_flood(device, caplog):
    tbe = make_module(device)
    for _ in range(120):
        batch_of([[1], [150], [2]], device).train(tbe).cpu()
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert 1 <= len(warnings) <= 20
    assert all("t1" in line and "t0" not in line and tbe.uuid in line for line in warnings)


@pytest.mark.parametrize("placement", ["hbm", "mixed"])
@pytest.mark.parametrize("prefetch", [False, True])
def test_fatal_names_the_table_and_leaves_the_module_usable(device, placement, prefetch):
    tbe = make_module(device, placement, bounds_check="fatal")
    before, batch = snapshot(tbe), batch_of([[1], [150], [-1]], device)
    with pytest.raises(IndexError, match="t1"):
        if prefetch:
            batch.prefetch(tbe)
        batch.train(tbe)
    assert_same(snapshot(tbe), before)
    check_training(tbe, [random_batch(0, device)])


@pytest.mark.parametrize("placement", ["hbm", "mixed"])
@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_id_minus_one_contributes_nothing(device, placement, pooling):
    dims = [8] * 3 if pooling == "none" else DIMS
    tbe = make_module(device, placement, pooling=pooling, dims=dims)
    batches = [batch_of([[-1, 3], [-1], [-1] * 200, [], [6, -1, 6], [2]], device)]
    check_training(tbe, [*batches, batch_of([[-1]] * 3, device)], pooling=pooling)
    assert tbe.bounds_errors() == {}


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_padding_after_the_last_bag_is_no_fault(device, pooling):
    options = {"pooling": pooling, "dims": [8] * 3, "bounds_check": "fatal"}
    plain, padded = (make_module(device, **options) for _ in range(2))
    batch = random_batch(0, device)
    ids = torch.cat([batch.indices, batch.indices.new_full((50,), -1)])
    expected, output = batch.forward(plain), padded(ids, batch.offsets)
    assert_same(output[: len(expected)], expected)
    assert not output[len(expected) :].any()
    for each in (expected, output):
        each.square().sum().backward()
    assert_same(snapshot(padded), snapshot(plain))


@pytest.mark.parametrize("placement", ["hbm", "cached"])
def test_an_id_in_a_table_with_no_rows_touches_no_other_table(device, placement):
    tbe = make_module(device, placement, rows=(5, 0, 5))
    before = snapshot(tbe)
    assert not batch_of([[], [0, 3], []], device).train(tbe).any()
    assert_same(snapshot(tbe) | {"step": before["step"]}, before)
    assert tbe.bounds_errors() == {"t1": 2}


def check_contained(device, placement, offsets, mode, pooling="sum"):
    """Whatever the offsets say, id 3 can only read or change a row 3."""
    dims = [8] * 3 if pooling == "none" else DIMS
    tbe = make_module(device, placement, bounds_check=mode, pooling=pooling, dims=dims)
    for weights in tbe.split_embedding_weights():
        weights.fill_(1000)[3] = 1
    batch = Batch(torch.full((6,), 3), torch.tensor(offsets)).to(device)
    output = batch.train(tbe)
    assert ((output >= 0) & (output <= 6)).all()
    for weights in tbe.split_embedding_weights():
        assert (weights[:3] == 1000).all() and (weights[4:] == 1000).all()
        assert (weights[3] - 1).abs().max() < 1
    assert batch.offsets.tolist() == offsets
    return tbe


@pytest.mark.parametrize("offsets", BAD_OFFSETS.values(), ids=BAD_OFFSETS)
@pytest.mark.parametrize("placement", ["hbm", "mixed"])
def test_bad_offsets(device, placement, offsets):
    assert check_contained(device, placement, offsets, "warning").bounds_errors()
    assert not check_contained(device, placement, offsets, "ignore", "none").bounds_errors()
    with pytest.raises(IndexError, match="offsets"):
        check_contained(device, placement, offsets, "fatal")


@given(
    offsets=st.lists(st.integers(-3, 9), min_size=7, max_size=7),
    pooling=st.sampled_from(["sum", "mean", "none"]),
)
def test_random_offsets_are_contained_and_reported(offsets, pooling):
    tbe = check_contained("cpu", "mixed", offsets, "warning", pooling)
    valid = offsets == sorted(offsets) and (offsets[0], offsets[-1]) == (0, 6)
    assert bool(tbe.bounds_errors()) != valid
