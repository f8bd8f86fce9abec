"""The module obeys autograd's controls as `nn.Embedding` does under `torch.optim`."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sharded_tbe import Table, TableBatchedEmbedding, optim
from tests.support import assert_close, assert_same, make_module, random_batch, snapshot

LR = 0.1


class Pair:
    """Our module with SGD, and its twin in plain torch. Both are called with ids alone."""

    def __init__(self, device, **options):
        table = Table("t", 20, 4, "cached", 0.3)
        self.tbe = TableBatchedEmbedding([table], optim.SGD(LR), device=device, seed=0, **options)
        self.plain = nn.Embedding.from_pretrained(self.weights().clone(), freeze=False)
        self.sgd = torch.optim.SGD(self.plain.parameters(), LR)

    def ids(self, *ids):
        return torch.tensor(ids, device=self.tbe.device)

    def ours(self, ids, weights=None):
        return self.tbe(ids, torch.arange(len(ids) + 1, device=ids.device), weights)

    @property
    def both(self):
        return self.ours, self.plain

    def weights(self):
        return self.tbe.read_rows("t", torch.arange(20))

    def assert_equal_after_torchs_step(self):
        self.sgd.step()
        self.sgd.zero_grad()
        assert_close(self.weights(), self.plain.weight.detach(), 1e-6)


@pytest.mark.parametrize("depth", [0, 2])
def test_requires_grad_freezes_and_thaws_through_any_parent(device, depth):
    pair = Pair(device)
    model, head = pair.tbe, torch.ones(4, device=device, requires_grad=True)
    for _ in range(depth):
        model = nn.Sequential(model)
    for trained in (True, False, True):
        model.requires_grad_(trained)
        pair.plain.requires_grad_(trained)
        for lookup in pair.both:
            output = lookup(pair.ids(1, 2))
            assert output.requires_grad == trained
            (output * head).sin().sum().backward()
        pair.assert_equal_after_torchs_step()
    assert pair.tbe.step == 2 and not list(model.parameters())


def test_freezing_between_the_passes_counts_and_a_copy_stays_frozen():
    pair = Pair("cpu")
    loss = pair.ours(pair.ids(1)).sum()
    pair.tbe.requires_grad_(False)
    loss.backward()
    pair.tbe = copy.deepcopy(pair.tbe)
    assert not pair.ours(pair.ids(1)).requires_grad
    pair.assert_equal_after_torchs_step()


def test_a_frozen_module_still_gives_sample_weights_their_gradient(device):
    pair = Pair(device)
    pair.tbe.requires_grad_(False)
    weights = torch.ones(2, device=device, requires_grad=True)
    pair.ours(pair.ids(1, 2), weights).sum().backward()
    assert_close(weights.grad, pair.weights()[1:3].sum(1))
    pair.assert_equal_after_torchs_step()


@pytest.mark.parametrize("optimizer", [optim.SGD(), None])
def test_thawing_a_table_without_state_is_reported(optimizer):
    tbe = TableBatchedEmbedding([Table("fixed", 5, 4, frozen=True)], optimizer, device="cpu")
    with pytest.warns(UserWarning, match="'fixed' stays frozen"):
        assert not tbe.requires_grad_(True)(torch.tensor([1]), torch.arange(2)).requires_grad


@pytest.mark.parametrize("call", ["grad", "inputs"])
def test_asking_for_other_gradients_updates_nothing(device, call):
    pair = Pair(device)
    weights = torch.ones(2, device=device, requires_grad=True)
    loss = pair.ours(pair.ids(1, 2), weights).sum()
    if call == "grad":
        torch.autograd.grad(loss, weights, retain_graph=True)
    else:
        loss.backward(inputs=[weights], retain_graph=True)
    assert pair.tbe.step == 0
    loss.backward()
    pair.plain(pair.ids(1, 2)).sum().backward()
    pair.assert_equal_after_torchs_step()


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_accumulate_counts_passes_however_many_lookups_they_have(device, reentrant):
    pair = Pair(device, accumulate=3)
    one = torch.ones(1, device=device, requires_grad=True)
    for passes in range(3):
        assert (pair.tbe.step, pair.tbe.pending_gradients) == (0, passes)
        for lookup in pair.both:

            def tower(ids, factor, lookup=lookup):
                return (lookup(ids) * factor).sin()

            inputs = [(pair.ids(passes, 7), one), (pair.ids(7, passes + 1), one)]
            if reentrant is None:
                query, item = (tower(*each) for each in inputs)
            else:
                query, item = (checkpoint(tower, *x, use_reentrant=reentrant) for x in inputs)
            (query * item).sum().backward()
    assert (pair.tbe.step, pair.tbe.pending_gradients) == (1, 0)
    pair.assert_equal_after_torchs_step()


def test_a_pass_that_fails_does_not_count():
    pair = Pair("cpu", accumulate=2)
    early = torch.ones(1, requires_grad=True).clone()
    early.register_hook(lambda _: 1 / 0)
    for lookup in pair.both:
        lookup(pair.ids(1)).sum().backward()
    with pytest.raises(ZeroDivisionError):
        (pair.ours(pair.ids(2)) * early).sum().backward()
    assert pair.tbe.pending_gradients == 1
    for lookup in pair.both:
        lookup(pair.ids(3)).sum().backward()
    pair.assert_equal_after_torchs_step()


def test_passes_that_overlap_on_two_threads_count_as_two():
    pair, both_are_running = Pair("cpu", accumulate=2), threading.Barrier(2, timeout=60)

    def step(row):
        early = torch.ones(1, requires_grad=True).clone()
        early.register_hook(lambda gradient: gradient + 0 * both_are_running.wait())
        (pair.ours(pair.ids(row)) * early).sum().backward()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(step, [1, 2]))
    pair.plain(pair.ids(1, 2)).sum().backward()
    pair.assert_equal_after_torchs_step()


def test_the_gradients_of_sample_weights_come_from_the_rows_that_were_read(device):
    pair = Pair(device)
    weights, rows = torch.ones(1, device=device, requires_grad=True), pair.weights()
    (pair.ours(pair.ids(1), weights) + pair.ours(pair.ids(1))).sum().backward()
    assert_close(weights.grad, rows[1:2].sum(1), 1e-6)
    assert pair.tbe.step == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_lookups_are_repeated_on_the_same_weights(device, reentrant):
    pair = Pair(device)
    for lookup in pair.both:
        value = torch.ones(2, 4, device=device, requires_grad=True)
        for _ in range(2):

            def block(value, lookup=lookup):
                return (3 * value * lookup(pair.ids(1, 2))).sin()

            value = checkpoint(block, value, use_reentrant=reentrant)
        value.sum().backward()
    assert pair.tbe.cache_stats().unique_misses == 2
    pair.assert_equal_after_torchs_step()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_only_some_lookups_is_right_or_reported(reentrant):
    pair = Pair("cpu")

    def gradient(lookup):
        one = torch.ones(1, requires_grad=True)
        first = checkpoint(lambda x: (x * lookup(pair.ids(1))).sin(), one, use_reentrant=reentrant)
        (first + lookup(pair.ids(1))).sum().backward()
        return one.grad

    if reentrant:  # Nothing shows that kind before the first backward pass.
        with pytest.warns(UserWarning, match="activation checkpointing"):
            gradient(pair.ours)
        pair.plain.weight.data.copy_(pair.weights())
    assert_close(*map(gradient, pair.both), 1e-6)
    pair.assert_equal_after_torchs_step()


def test_hooks_on_the_output_and_on_the_module_change_the_update():
    pair = Pair("cpu")
    pair.tbe.register_full_backward_pre_hook(lambda _, gradients: (2 * gradients[0],))
    output = pair.ours(pair.ids(1, 2))
    output.register_hook(lambda gradient: 3 * gradient)
    with warnings.catch_warnings(action="ignore"):  # Torch notes that no input has a gradient.
        output.sum().backward()
    (6 * pair.plain(pair.ids(1, 2))).sum().backward()
    pair.assert_equal_after_torchs_step()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_scaler_is_undone_and_an_overflow_is_skipped(device, accumulate):
    scalers = [torch.amp.GradScaler(device, growth_interval=2) for _ in range(2)]
    pair = Pair(device, accumulate=accumulate, grad_scaler=scalers[0])
    # The dense gradients stay finite, so only the tables can report the overflow.
    bias = torch.zeros(1, device=device, requires_grad=True)
    optimizers = torch.optim.SGD([bias], LR), pair.sgd
    for step in range(5):
        for lookup, scaler, sgd in zip(pair.both, scalers, optimizers, strict=True):
            for part in range(accumulate):
                factor = torch.inf if (step, part) == (2, 0) else 1
                loss = (factor * lookup(pair.ids(step, 9))).sum() + lookup(pair.ids(11)).sum()
                scaler.scale(loss + bias.sum()).backward()
            scaler.step(sgd)
            scaler.update()
            sgd.zero_grad()
        assert scalers[0].get_scale() == scalers[1].get_scale()
        assert_close(pair.weights(), pair.plain.weight.detach(), 1e-6)
    assert pair.tbe.step == {1: 8, 2: 4}[accumulate]  # Without accumulation, each lookup is one.


def test_scaling_comes_before_clipping_and_reaches_sample_weights(device):
    scaler, results = torch.amp.GradScaler(device), []
    for options in ({}, {"grad_scaler": scaler}):
        tbe = make_module(device, "mixed", optim.Adagrad(max_gradient=0.5), **options)
        batch = random_batch(0, device, weighted=True)
        batch.weights.requires_grad_()
        output = batch.forward(tbe)
        loss = (output * batch.gradient(output)).sum()
        (scaler.scale(loss) if options else loss).backward()
        results.append((snapshot(tbe), batch.weights.grad / (scaler.get_scale() if options else 1)))
    assert_same(*results)


def test_fp16_autocast_warns_once_unless_there_is_a_scaler(device):
    def warnings_of(dtype, **options):
        pair = Pair(device, **options)
        with warnings.catch_warnings(record=True, action="always") as said:
            for _ in range(2):
                with torch.autocast(device, dtype):
                    pair.ours(pair.ids(1))
        return [str(each.message) for each in said]

    (message,) = warnings_of(torch.float16)
    assert "grad_scaler" in message
    assert not warnings_of(torch.bfloat16)
    assert not warnings_of(torch.float16, grad_scaler=torch.amp.GradScaler(device, enabled=False))


def test_a_scaler_needs_no_other_optimizer():
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    pair = Pair("cpu", grad_scaler=scaler)
    scaler.scale(pair.ours(pair.ids(1)).sum()).backward()
    scaler.update()
    assert scaler.get_scale() == 2 * 65536


def test_a_copy_does_not_take_a_copy_of_the_scaler():
    tbe = Pair("cpu", grad_scaler=torch.amp.GradScaler("cpu")).tbe
    with pytest.warns(UserWarning, match="is a copy of one that had a grad_scaler"):
        copy.deepcopy(tbe)(torch.tensor([1]), torch.arange(2))
    with pytest.raises(TypeError, match="grad_scaler"):
        tbe.grad_scaler = 65536
