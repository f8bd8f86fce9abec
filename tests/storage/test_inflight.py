"""Batches in flight: every order of prefetch, forward, backward and state access is safe."""

import copy
import gc
import weakref

import pytest
import torch

from sharded_tbe import Cache
from tests.support import ADAM, assert_same, batch_of, make_module, random_batch, snapshot, train

SLOTS = 60


@pytest.fixture(params=["lfu", "lru"])
def pair(request, device):
    """A module with a warm, dirty cache and all three placements, and its twin in HBM."""
    cache = Cache(rows=SLOTS - 10, staging_rows=10, policy=request.param)
    pair = make_module(device, "mixed", ADAM, cache=cache), make_module(device, "hbm", ADAM)
    for module in pair:
        train(module, [random_batch(seed, device) for seed in range(100, 104)])
    return pair


@pytest.fixture
def batches(device):
    return [random_batch(seed, device) for seed in range(6)]


def assert_train_alike(pair, batches):
    tbe, hbm = pair
    assert_same(train(tbe, batches), train(hbm, batches))
    assert_same(snapshot(tbe), snapshot(hbm))


def assert_nothing_is_pinned(tbe):
    """A batch of as many rows as there are slots finds room for them all."""
    tbe.reset_cache_stats()
    with torch.no_grad():
        batch_of([[], list(range(150 - SLOTS, 150)), []], tbe.device).forward(tbe)
    assert tbe.cache_stats().no_slot == 0


def live_tensors():
    gc.collect()
    return sum(type(value) is torch.Tensor for value in gc.get_objects())


def test_a_prefetched_batch_is_prepared_once_in_any_order(pair, batches):
    tbe = pair[0]
    tbe.reset_cache_stats()
    for batch in batches:
        batch.prefetch(tbe)
    assert tbe.cache_stats().calls == 6
    assert_train_alike(pair, [batches[i] for i in (3, 0, 5, 1, 4, 2)])
    assert tbe.cache_stats().calls == 6
    assert_nothing_is_pinned(tbe)


@pytest.mark.parametrize("changed", ["indices", "offsets"])
def test_tensors_changed_after_their_prefetch_are_prepared_again(pair, batches, changed):
    batches[0].prefetch(pair[0])
    getattr(batches[0], changed)[1:3] = 0
    assert_train_alike(pair, batches)


def test_new_tensors_in_the_memory_of_a_dead_prefetch_do_not_match_it(pair, device):
    for i in range(6):
        batch_of([[i], [i], [i]], device).prefetch(pair[0])
        assert_train_alike(pair, [batch_of([[i + 1], [i + 9], [0]], device)])


def test_the_same_tensors_with_other_batch_sizes_do_not_match(pair, device):
    batch = batch_of([[1], [2], [3], [4], [5], [6]], device)
    pair[0].prefetch(batch.indices, batch.offsets, [[1], [2], [3]])
    assert_train_alike(pair, [batch])


def test_a_batch_prefetched_twice(pair, batches):
    for _ in range(2):
        batches[0].prefetch(pair[0])
    assert_train_alike(pair, batches)
    assert_train_alike(pair, batches * 3)
    assert_nothing_is_pinned(pair[0])


def test_batches_that_are_never_used_expire(pair, batches, device):
    unused = [random_batch(seed, device) for seed in range(200, 240)]
    for batch in unused:
        batch.prefetch(pair[0])
    assert_train_alike(pair, batches * 11 + unused[:1])
    assert_nothing_is_pinned(pair[0])


def test_forward_without_backward_leaks_no_pins(pair, batches):
    for batch in batches * 10:
        batch.forward(pair[0])
    assert_nothing_is_pinned(pair[0])
    assert_train_alike(pair, batches)


@pytest.mark.parametrize("call", ["forward", "prefetch", "train"])
def test_batches_leak_no_memory(device, call):
    tbe, counts = make_module(device, "mixed", ADAM), []
    for _ in range(2):
        for _ in range(40):
            getattr(random_batch(0, device), call)(tbe)
        counts.append(live_tensors())
    assert counts[1] <= counts[0]


def test_backward_frees_the_batch_while_its_output_lives(pair, device):
    batch = random_batch(0, device)
    indices = weakref.ref(batch.indices)
    batch.prefetch(pair[0])
    output = batch.forward(pair[0])
    output.sum().backward()
    del batch
    assert indices() is None
    assert_nothing_is_pinned(pair[0])


@pytest.mark.parametrize("count", [2, 24])
@pytest.mark.parametrize("together", [False, True])
def test_many_forwards_before_a_backward(pair, batches, count, together):
    for module in pair:
        outputs = [batch.forward(module) for batch in (batches * 4)[:count]]
        losses = [output.square().sum() for output in outputs]
        for loss in [sum(losses)] if together else losses:
            loss.backward()
    assert_train_alike(pair, batches)
    assert_nothing_is_pinned(pair[0])


def test_backward_twice_through_a_retained_graph(pair, batches):
    for module in pair:
        loss = batches[0].forward(module).sum()
        loss.backward(retain_graph=True)
        train(module, batches[1:])
        loss.backward()
    assert_train_alike(pair, batches)


def test_prefetch_between_forward_and_backward(pair, batches):
    tbe, hbm = pair
    for batch, following in zip(batches, batches[1:] + batches[:1], strict=True):
        output = batch.forward(tbe)
        following.prefetch(tbe)
        output.backward(batch.gradient(output))
        assert_same(output, batch.train(hbm))
    assert_train_alike(pair, batches)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_with_batches_queued(pair, batches, device, mode):
    tbe, hbm = pair
    batches[0].prefetch(tbe)
    batches[1].prefetch(tbe)
    tbe.eval()
    with mode():
        batches[2].prefetch(tbe)
        for batch in [batches[1], *(random_batch(seed, device) for seed in range(50, 54))]:
            batch.prefetch(tbe)
            assert_same(batch.forward(tbe), batch.forward(hbm))
    tbe.train()
    assert_train_alike(pair, batches)


def test_state_dict_needs_no_flush(pair):
    assert_same(snapshot(pair[0]), snapshot(pair[1]))


@pytest.mark.parametrize(
    "method", ["split_embedding_weights", "split_optimizer_states", "get_optimizer_state"]
)
def test_views_need_no_flush(pair, method):
    assert_same(*(getattr(module, method)() for module in pair))


def test_state_dict_of_a_parent_needs_no_flush(pair, batches):
    parents = [torch.nn.ModuleDict({"tables": module}) for module in pair]
    saved = copy.deepcopy(parents[0].state_dict())
    assert_same(saved, parents[1].state_dict())
    for parent in parents:
        train(parent["tables"], batches)
        parent.load_state_dict(saved)
    assert_same(snapshot(pair[0])["t0.weight"], saved["tables.t0.weight"])
    assert_train_alike(pair, batches)


@pytest.mark.parametrize("keys", [None, ["t0.weight"], ["t0.exp_avg", "t1.exp_avg_sq"]], ids=str)
def test_load_over_a_warm_cache_with_a_batch_queued(pair, batches, device, keys):
    source = make_module(device, "hbm", ADAM, seed=2)
    train(source, batches)
    loaded = {key: value for key, value in snapshot(source).items() if not keys or key in keys}
    expected = snapshot(pair[1]) | loaded
    batches[0].prefetch(pair[0])
    for module in pair:
        module.load_state_dict(loaded, strict=not keys)
    assert_same(snapshot(pair[0]), expected)
    assert_train_alike(pair, batches)


def test_writes_through_views_over_a_warm_cache(pair, batches):
    batches[0].prefetch(pair[0])
    for module in pair:
        weights, states = module.split_embedding_weights(), module.split_optimizer_states()
        batches[1].prefetch(module)
        for view in weights + [state[0] for state in states]:
            view.neg_()
    assert_train_alike(pair, batches)


def test_a_write_between_forward_and_backward(pair, batches):
    for module in pair:
        output = batches[0].forward(module)
        module.split_embedding_weights()[0].fill_(1)
        output.sum().backward()
    assert_train_alike(pair, batches)


def test_old_views_are_current_and_writable_after_a_flush(pair, batches):
    views = [module.split_embedding_weights() for module in pair]
    for module in pair:
        train(module, batches)
        module.flush()
    assert_same(*views)
    for view in views[0] + views[1]:
        view.mul_(2)
    assert_train_alike(pair, batches)
