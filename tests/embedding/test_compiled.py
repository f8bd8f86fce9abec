"""Under `torch.compile` a module trains as it does eagerly."""

import copy
import gc

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from tests.support import ADAM, assert_close, assert_same, make_module, random_batch, snapshot

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def whole(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


def eager(function):
    return function


@pytest.mark.parametrize("accumulate", [1, 2])
def test_inductor_trains_as_eager_does_under_a_changing_rate(device, accumulate):
    backend = CompileCounterWithBackend("inductor")

    def run(wrap):
        tbe = make_module(device, "mixed", ADAM, accumulate=accumulate)
        dense = torch.linspace(-1, 1, 40, device=device).requires_grad_()
        model = wrap(lambda ids, offsets: (tbe(ids, offsets) * dense).tanh().sum())
        losses = []
        for seed in range(6):
            batch = random_batch(seed, device)
            batch.prefetch(tbe)
            tbe.set_learning_rate(0.05 / (1 + seed))
            losses.append(model(batch.indices, batch.offsets))
            losses[-1].backward()
        assert tbe.step == 6 // accumulate
        return losses, dense.grad, snapshot(tbe), tbe.cache_stats().calls

    assert_close(run(lambda function: whole(function, backend)), run(eager))
    assert backend.frame_count <= 2  # The second is for any number of ids.


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"pooling": "mean", "output_dtype": torch.bfloat16}, {}),
        ({"pooling": "none", "dims": (8, 8, 8)}, {}),
        ({}, {"weighted": True}),
        ({}, {"sizes": [[1, 2], [0, 3], [4, 4]]}),
    ],
    ids=["mean", "unpooled", "weighted", "variable batch"],
)
def test_every_kind_of_lookup_gives_the_same_bits(device, options, shape):
    def run(wrap):
        tbe = make_module(device, "mixed", ADAM, **options)
        model, outputs = wrap(tbe), []
        for seed in range(3):
            outputs.append(random_batch(seed, device, **shape).train(model))
        with torch.no_grad():
            outputs.append(random_batch(2, device, **shape).forward(model))
        return outputs, snapshot(tbe)

    assert_same(run(whole), run(eager))


def test_a_keyed_jagged_tensor_and_its_prefetch(device):
    torchrec = pytest.importorskip("torchrec")

    def run(wrap):
        tbe = make_module(device, "cached", feature_names=["a", "b", "c"])
        batch = random_batch(0, device)
        features = torchrec.KeyedJaggedTensor(["a", "b", "c"], batch.indices, offsets=batch.offsets)
        tbe.prefetch(features)
        wrap(tbe)(features).square().sum().backward()
        assert tbe.cache_stats().calls == 1
        return snapshot(tbe)

    assert_same(run(whole), run(eager))


@pytest.mark.parametrize(("learnt", "recomputed"), [(False, False), (True, False), (True, True)])
def test_two_lookups_are_two_updates(device, learnt, recomputed):
    def run(wrap):
        tbe = make_module(device, "mixed")
        batches = [random_batch(seed, device, weighted=True) for seed in range(2)]
        weights = [batch.weights.requires_grad_(learnt) for batch in batches]

        def both():
            return (batches[0].forward(tbe).sin() * batches[1].forward(tbe).cos()).sum()

        model = wrap(lambda: checkpoint(both, use_reentrant=False) if recomputed else both())
        for _ in range(2):
            model().backward()
        assert tbe.step == 4
        return [each.grad for each in weights], snapshot(tbe)

    assert_close(run(lambda function: whole(function, "inductor")), run(eager))


def test_two_equal_lookups_are_not_merged_into_one_update(device):
    def run(wrap):
        tbe, batch = make_module(device, "mixed"), random_batch(0, device)
        wrap(lambda: (batch.forward(tbe) + batch.forward(tbe)).sin().sum())().backward()
        assert tbe.step == 2
        return snapshot(tbe)

    assert_close(run(lambda function: whole(function, "inductor")), run(eager))


def test_a_pass_for_other_gradients_and_a_frozen_module_train_nothing(device):
    tbe, batch = make_module(device, "mixed", ADAM), random_batch(0, device)
    dense, before = torch.ones(40, device=device, requires_grad=True), snapshot(tbe)
    model = whole(lambda: (batch.forward(tbe) * dense).sum())
    torch.autograd.grad(model(), dense)
    model().backward(inputs=[dense])
    tbe.requires_grad_(False)
    model().backward()
    assert_same(snapshot(tbe), before)
    tbe.requires_grad_(True)
    model().backward()
    assert tbe.step == 1


def test_a_forward_without_a_backward_gives_its_batch_up(device):
    tbe, batch = make_module(device, "cached"), random_batch(0, device)
    output = batch.forward(whole(tbe))
    abandoned = tbe._runtime.batches.abandoned
    assert not abandoned
    del output
    gc.collect()
    assert len(abandoned) == 1


def test_a_copy_trains_its_own_tables_with_the_same_code(device):
    backend = CompileCounterWithBackend("aot_eager")
    first, batch = make_module(device), random_batch(0, device)
    second = copy.deepcopy(first)
    model = whole(lambda tbe: batch.forward(tbe).sum(), backend)
    for tbe in first, second, second:
        model(tbe).backward()
    assert (first.step, second.step, backend.frame_count) == (1, 2, 1)


def test_a_scaler_is_asked_for_and_obeyed(device):
    def run(wrap, scaler):
        tbe, batch = make_module(device, "mixed", grad_scaler=scaler), random_batch(0, device)
        model = wrap(lambda: batch.forward(tbe).tanh().sum())
        with torch.autocast(device, torch.float16):
            loss = model()
        (loss if scaler is None else scaler.scale(loss)).backward()
        return snapshot(tbe)

    with pytest.warns(UserWarning, match="without a grad_scaler"):
        unscaled = run(whole, None)
    assert_close(run(whole, torch.amp.GradScaler(device)), unscaled)


def test_parameters_with_sparse_gradients_are_a_graph_break(device):
    def run(wrap):
        tbe = make_module(device, optimizer=None)
        random_batch(0, device).train(wrap(tbe))
        return [weight.grad.to_dense() for weight in tbe.parameters()]

    assert_same(run(torch.compile(backend="aot_eager")), run(eager))
