"""Every optimizer against its dense definition, and against torch.optim where that has it."""

import math
from dataclasses import replace

import pytest
import torch

from sharded_tbe import Table, TableBatchedEmbedding, optim
from tests.reference import Reference, check_training
from tests.support import (
    OPTIMIZERS,
    assert_close,
    assert_same,
    batch_of,
    make_module,
    random_batch,
    snapshot,
)


@pytest.mark.parametrize("placement", ["hbm", "mixed"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_state_match_the_definition(device, placement, name):
    tbe = make_module(device, placement, OPTIMIZERS[name])
    check_training(tbe, [random_batch(seed, device) for seed in range(12)])


@pytest.mark.parametrize(
    "name, peer",
    [
        ("adagrad", lambda w, o: torch.optim.Adagrad(w, o.lr, eps=o.eps)),
        (
            "adam",
            lambda w, o: torch.optim.AdamW(w, o.lr, (o.beta1, o.beta2), o.eps, o.weight_decay),
        ),
    ],
)
def test_torch_optim_agrees_when_every_row_is_used(device, name, peer):
    tbe = make_module(device, "mixed", OPTIMIZERS[name], rows=(5, 5, 5))
    reference = Reference(tbe)
    optimizer = peer(reference.weights, OPTIMIZERS[name])
    for seed in range(10):
        batch = batch_of([[0, 1, 1], [2, 3], [4, 0]] * 3, device, seed)
        assert_close(batch.train(tbe), batch.train(reference))
        optimizer.step()
        optimizer.zero_grad()
    states = [
        {key: optimizer.state[w][key] for key in tbe.optimizer.state} for w in reference.weights
    ]
    assert_close(tbe.split_embedding_weights(), reference.weights)
    assert_close(tbe.get_optimizer_state(), states)


@pytest.mark.parametrize("l1, l2", [(0, 0), (1.5, 0), (0, 2), (1.5, 2)])
def test_ftrl_is_the_published_algorithm_under_a_changing_rate(device, l1, l2):
    beta = 0.3
    tbe = TableBatchedEmbedding(
        [Table("t", 6, 5)], optim.FTRL(beta=beta, l1=l1, l2=l2), device=device
    )
    w = tbe.split_embedding_weights()[0].cpu().double()
    z, squares, last_inverse_rate = torch.zeros_like(w), torch.zeros_like(w), torch.zeros_like(w)
    generator = torch.Generator().manual_seed(0)
    for lr in [0.1, 0.5, 0.5, 0.2, 0.05, 0.3]:
        g = torch.randn(6, 5, generator=generator)
        tbe.set_learning_rate(lr)
        tbe(torch.arange(6, device=device), torch.arange(7, device=device)).backward(g.to(device))
        squares += g * g
        inverse_rate = (beta + squares.sqrt()) / lr
        z += g - (inverse_rate - last_inverse_rate) * w
        w = torch.where(z.abs() <= l1, 0, (z.sign() * l1 - z) / (inverse_rate + l2))
        last_inverse_rate = inverse_rate
    trained = tbe.split_embedding_weights()[0].cpu()
    assert_close(trained, w)
    assert torch.equal(trained == 0, w == 0)
    assert (trained == 0).any() == (l1 > 0)


def test_ftrl_without_penalties_is_torchs_adagrad(device):
    tbe = make_module(device, "mixed", optim.FTRL(0.1, beta=0.01))
    reference = Reference(tbe)
    optimizer = torch.optim.Adagrad(reference.weights, 0.1, eps=0.01)
    for seed in range(10):
        batch = random_batch(seed, device)
        assert_close(batch.train(tbe), batch.train(reference))
        optimizer.step()
        optimizer.zero_grad()
    assert_close(tbe.split_embedding_weights(), reference.weights)


def test_ftrl_at_a_rate_of_zero_moves_no_weight(device):
    tbe = make_module(device, "hbm", OPTIMIZERS["ftrl"])
    random_batch(0, device).train(tbe)
    before = [weights.clone() for weights in tbe.split_embedding_weights()]
    tbe.set_learning_rate(0)
    random_batch(0, device).train(tbe)
    assert_same(tbe.split_embedding_weights(), before)
    assert all(value.isfinite().all() for value in snapshot(tbe).values())


@pytest.mark.parametrize("name", ["lamb", "partial lamb", "lars", "ftrl"])
def test_zero_rows_and_zero_gradients_give_no_nan(device, name):
    tbe = make_module(device, "hbm", OPTIMIZERS[name])
    tbe.split_embedding_weights()[0].zero_()
    (random_batch(0, device).forward(tbe) * 0).sum().backward()
    assert all(value.isfinite().all() for value in snapshot(tbe).values())


def test_a_new_learning_rate_applies_to_the_next_step(device):
    tbe = make_module(device, "mixed")
    reference = Reference(tbe)
    for seed, lr in enumerate([0.5, 0, 1, 0.01]):
        batch = random_batch(seed, device)
        batch.prefetch(tbe)
        tbe.set_learning_rate(lr)
        reference.optimizer = replace(reference.optimizer, lr=lr)
        assert tbe.get_learning_rate() == lr
        assert_close(batch.train(tbe), reference.train(batch))
    assert_close(snapshot(tbe), reference.state)


def test_the_step_can_be_set(device):
    tbe = make_module(device, "hbm", OPTIMIZERS["adam"])
    tbe.step = 2**31 + 5
    check_training(tbe, [random_batch(0, device)])
    assert tbe.step == 2**31 + 6


@pytest.mark.parametrize(
    "optimizer, shapes",
    [
        (optim.SGD(), {}),
        (optim.Adagrad(), {"sum": (5, 4)}),
        (optim.RowwiseAdagrad(), {"sum": (5,)}),
        (optim.CounterRowwiseAdagrad(), {"sum": (5,), "prev_iter": (5,), "row_counter": (5,)}),
        (optim.Adam(), {"exp_avg": (5, 4), "exp_avg_sq": (5, 4)}),
        (optim.PartialRowwiseAdam(), {"exp_avg": (5, 4), "exp_avg_sq": (5,)}),
        (optim.LAMB(), {"exp_avg": (5, 4), "exp_avg_sq": (5, 4)}),
        (optim.PartialRowwiseLAMB(), {"exp_avg": (5, 4), "exp_avg_sq": (5,)}),
        (optim.LARS(), {"momentum": (5, 4)}),
        (optim.FTRL(), {"sum": (5, 4), "penalty": (5, 4)}),
    ],
)
def test_state_is_named_and_starts_at_zero(device, optimizer, shapes):
    tbe = TableBatchedEmbedding([Table("t", 5, 4, "cached")], optimizer, device=device)
    expected = {name: torch.zeros(shape) for name, shape in shapes.items()}
    assert_same(tbe.get_optimizer_state(), [expected])
    assert_same(tbe.split_optimizer_states(), [tuple(expected.values())])


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: optim.SGD(-1), "lr"),
        (lambda: optim.SGD(math.nan), "lr"),
        (lambda: optim.SGD(max_gradient=-1), "max_gradient"),
        (lambda: optim.Adagrad(eps=-1), "eps"),
        (lambda: optim.Adam(beta1=1), "beta1"),
        (lambda: optim.FTRL(beta=0), "beta"),
        (lambda: optim.FTRL(l1=-1), "l1"),
        (lambda: optim.FTRL(l2=math.nan), "l2"),
        (lambda: optim.RowwiseAdagrad(weight_decay_mode="l1"), "weight_decay_mode"),
        (lambda: make_module("cpu").set_learning_rate(math.nan), "lr|learning"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
