"""With `accumulate=N`, N micro-batches give the update of one large batch."""

import pytest
import torch

from sharded_tbe import Cache, optim
from tests.reference import Reference
from tests.support import (
    ADAGRAD,
    ADAM,
    DIMS,
    assert_close,
    assert_same,
    batch_of,
    make_module,
    random_batch,
    snapshot,
    train,
)


def bags_of(batch):
    return [bag.tolist() for bag in batch.indices.split(batch.offsets.diff().tolist())]


@pytest.mark.parametrize("placement", ["hbm", "mixed"])
@pytest.mark.parametrize("optimizer", [ADAGRAD, ADAM], ids=["adagrad", "adam"])
def test_micro_batches_equal_one_large_batch(device, placement, optimizer):
    small = make_module(device, placement, optimizer, accumulate=3)
    large = make_module(device, "hbm", optimizer)
    for seed in range(4):
        batch = random_batch(seed, device, size=12)
        expected, bags = batch.train(large), bags_of(batch)
        for first in (0, 4, 8):
            assert (small.step, small.pending_gradients) == (seed, first // 4)
            part = batch_of([bag for i, bag in enumerate(bags) if 0 <= i % 12 - first < 4], device)
            output = part.forward(small)
            assert_close(output, expected[first : first + 4])
            output.backward(batch.gradient(expected)[first : first + 4])
    assert_close(snapshot(small), snapshot(large))


@pytest.mark.parametrize("pooling, dims", [("mean", DIMS), ("none", (8, 8, 8))])
def test_a_partial_window_is_applied_on_request(device, pooling, dims):
    clipped = optim.RowwiseAdagrad(0.1, eps=1e-3, max_gradient=0.5)
    tbe = make_module(device, "mixed", clipped, accumulate=3, pooling=pooling, dims=dims)
    reference = Reference(tbe, pooling)
    for window in (2, 3, 1):
        empty = batch_of([[]] * 3, device)
        for batch in [random_batch(window, device), empty, random_batch(0, device)][:window]:
            assert_close(batch.train(tbe), reference.backward(batch))
        tbe.apply_gradients()
        reference.update()
        assert tbe.pending_gradients == 0
        assert_close(snapshot(tbe), reference.state)


def test_a_window_holds_no_pins(device):
    options = {"rows": [100], "dims": [16], "accumulate": 4}
    tbe = make_module(device, "cached", cache=Cache(rows=8), **options)
    hbm = make_module(device, "hbm", **options)
    batches = [batch_of([list(range(first, first + 8))], device) for first in (0, 8, 16, 4)] * 2
    assert_same(train(tbe, batches[:3]), train(hbm, batches[:3]))
    assert tbe.cache_stats().no_slot == 0
    assert_same(train(tbe, batches[3:], ahead=1), train(hbm, batches[3:]))
    assert_same(snapshot(tbe), snapshot(hbm))


def test_a_window_keeps_its_own_copy_of_gradients_and_ids(device):
    tbe, expected = (make_module(device, accumulate=2) for _ in range(2))
    train(expected, [random_batch(seed, device) for seed in range(2)])
    for seed in range(2):
        batch = random_batch(seed, device)
        output = batch.forward(tbe)
        gradient = batch.gradient(output)
        output.backward(gradient)
        for tensor in (gradient, batch.indices, batch.offsets):
            tensor.zero_()
    assert_same(snapshot(tbe), snapshot(expected))


def test_checkpoints_fall_on_window_boundaries():
    tbe = make_module("cpu", "mixed", accumulate=2)
    saved = snapshot(tbe)
    random_batch(0).train(tbe)
    with pytest.raises(RuntimeError, match="apply_gradients"):
        tbe.state_dict()
    tbe.load_state_dict(saved)
    tbe.apply_gradients()
    assert_same(snapshot(tbe), saved)


def test_evaluation_does_not_count_towards_a_window():
    tbe = make_module("cpu", accumulate=2)
    random_batch(0).train(tbe)
    with torch.no_grad():
        random_batch(1).forward(tbe)
    assert (tbe.step, tbe.pending_gradients) == (0, 1)
