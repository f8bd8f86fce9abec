"""Half-precision weights and outputs, stochastic rounding and autocast."""

import pytest
import torch

from sharded_tbe import Table, TableBatchedEmbedding, optim
from tests.reference import Reference
from tests.support import (
    assert_close,
    assert_same,
    batch_of,
    make_module,
    random_batch,
    snapshot,
    train,
)

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("weights", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("output", [torch.float32, *HALVES], ids=str)
def test_every_pairing_is_right_to_one_rounding(device, weights, output):
    tbe = make_module(device, "mixed", weights_dtype=weights, output_dtype=output)
    for seed in range(2):
        reference, batch = Reference(tbe), random_batch(seed, device)
        actual = batch.train(tbe)
        assert actual.dtype == output
        expected = reference.train(batch)
        close = {"atol": 1e-6, "check_device": False, "check_dtype": False}
        torch.testing.assert_close(actual, expected, rtol=torch.finfo(output).eps, **close)
        torch.testing.assert_close(
            snapshot(tbe), reference.state, rtol=max(torch.finfo(weights).eps, 1e-5), **close
        )
    assert {view.dtype for view in tbe.split_embedding_weights()} == {weights}
    assert {state[0].dtype for state in tbe.split_optimizer_states()} == {torch.float32}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_bags_are_summed_in_fp32(device, dtype):
    table = Table("t", 4, 16, init=torch.nn.init.ones_)
    tbe = TableBatchedEmbedding([table], device=device, weights_dtype=dtype)
    assert_same(batch_of([[1] * 4099], device).forward(tbe), torch.full((1, 16), 4099.0))


def nudged(device, dtype, start=1.0, steps=1, **options):
    """Weights at `start` after `steps` updates outwards, each a quarter of the gap to the next."""
    gap = torch.finfo(dtype).eps * max(abs(start), torch.finfo(dtype).tiny)
    tables = [Table(name, 512, 16, init=lambda w: w.fill_(start)) for name in "ab"]
    sgd = optim.SGD(gap / 4)
    tbe = TableBatchedEmbedding(tables, sgd, device=device, weights_dtype=dtype, **options)
    for _ in range(steps):
        output = batch_of([list(range(512))] * 2, device).forward(tbe)
        (output.sum() * (1 if start < 0 else -1)).backward()
    return (torch.stack(tbe.split_embedding_weights()).double().abs() - abs(start)) / gap


@pytest.mark.parametrize(
    "dtype, start",
    [(dtype, start) for dtype in HALVES for start in (1.0, -4.0)] + [(torch.float16, 2.0**-20)],
    ids=str,
)
def test_stochastic_rounding_is_unbiased(device, dtype, start):
    moves = nudged(device, dtype, start, seed=0)
    assert moves.unique().tolist() == [0, 1]
    assert moves.mean().item() == pytest.approx(0.25, abs=0.015)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_rounding_is_independent_across_tables_rows_columns_steps_and_seeds(device, dtype):
    first, other_seed = (nudged(device, dtype, seed=seed) for seed in (0, 1))
    second = nudged(device, dtype, steps=2, seed=0) - first
    for a, b in [
        (first[0], first[1]),
        (first[:, 1:], first[:, :-1]),
        (first[..., 1:], first[..., :-1]),
        (first, second),
        (first, other_seed),
    ]:
        assert (a * b).mean().item() == pytest.approx(1 / 16, abs=0.015)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_rounding_to_nearest_loses_small_updates(device, dtype):
    assert not nudged(device, dtype, steps=3, stochastic_rounding=False).any()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_stochastic_rounding_keeps_exact_and_special_values(device, dtype):
    values = [0, 1, -3, torch.finfo(dtype).max, torch.inf, -torch.inf, torch.nan, 2**-14] * 2
    values = torch.tensor(values, dtype=dtype).expand(64, 16)
    table = Table("t", 64, 16, init=lambda w: w.copy_(values))
    tbe = TableBatchedEmbedding([table], device=device, weights_dtype=dtype)
    output = batch_of([list(range(64))], device).forward(tbe)
    output.backward(torch.zeros_like(output))
    torch.testing.assert_close(snapshot(tbe)["t.weight"], values, rtol=0, atol=0, equal_nan=True)


def test_a_resumed_module_rounds_as_if_never_stopped(device):
    batches = [random_batch(seed, device) for seed in range(6)]
    whole = make_module(device, "hbm", weights_dtype=torch.bfloat16)
    resumed = make_module(device, "mixed", weights_dtype=torch.bfloat16)
    train(whole, batches[:3])
    resumed.load_state_dict(whole.state_dict())
    assert_same(train(resumed, batches[3:]), train(whole, batches[3:]))
    assert_same(snapshot(resumed), snapshot(whole))


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_changes_nothing_inside_the_module(device, weights):
    tbe, plain = make_module(device, "mixed"), make_module(device, "mixed")
    batch = random_batch(0, device, weighted=True)
    ours = batch.weights.to(weights).requires_grad_()
    theirs = ours.detach().float().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        output = tbe(batch.indices, batch.offsets, ours)
        output.sum().backward()
    expected = plain(batch.indices, batch.offsets, theirs)
    expected.sum().backward()
    assert output.dtype == torch.float32
    assert_close((output, snapshot(tbe)), (expected, snapshot(plain)), 1e-6)
    assert_close(ours.grad, theirs.grad, torch.finfo(weights).eps)
