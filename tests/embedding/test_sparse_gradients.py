"""With no fused optimizer, the tables are parameters that torch.optim trains."""

from dataclasses import replace

import pytest
import torch

from sharded_tbe import TableBatchedEmbedding
from tests.reference import Reference
from tests.support import (
    DIMS,
    PLACEMENTS,
    assert_close,
    assert_same,
    batch_of,
    make_module,
    make_tables,
    random_batch,
    snapshot,
)


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_gradients_are_sparse_add_up_and_change_no_weight(device, pooling):
    dims = [8] * 3 if pooling == "none" else DIMS
    tbe = make_module(device, "mixed", None, pooling=pooling, dims=dims)
    reference, before = Reference(tbe, pooling), snapshot(tbe)
    batches = [random_batch(seed, device, weighted=pooling == "sum") for seed in range(2)]
    for batch in [*batches, batch_of([[-1], [], [3]], device), batch_of([], device)]:
        assert_close(batch.train(tbe), batch.train(reference))
    gradients = [parameter.grad for parameter in tbe.parameters()]
    assert all(gradient.is_sparse for gradient in gradients)
    assert_close([g.to_dense() for g in gradients], [w.grad for w in reference.weights])
    assert_same(tbe.split_embedding_weights(), [before[f"t{i}.weight"] for i in range(3)])


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
def test_torch_optim_trains_the_tables(device, placement, kind):
    tbe = make_module(device, placement, None)
    reference = Reference(tbe)
    optimizers = [kind(tbe.parameters(), lr=0.1), kind(reference.weights, lr=0.1)]
    for seed in range(5):
        batch = random_batch(seed, device)
        batch.prefetch(tbe)
        assert_close(batch.train(tbe), batch.train(reference))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(tbe.split_embedding_weights(), reference.weights)


def test_a_frozen_table_gets_no_gradient(device):
    tables = make_tables()
    tables[0] = replace(tables[0], frozen=True)
    tbe = TableBatchedEmbedding(tables, None, device=device)
    random_batch(0, device).train(tbe)
    assert [p.shape for p in tbe.parameters() if p.grad is not None] == [(150, 12), (7, 12)]


def test_a_fused_module_offers_torch_optim_nothing():
    assert not list(make_module("cpu").parameters())
