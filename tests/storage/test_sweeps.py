"""Queued batches share sweeps, and their rows are the last to be evicted."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sharded_tbe import Cache
from sharded_tbe.embedding.shards import set_trained
from sharded_tbe.kernels.cache.order import order_pairs_torch, order_pairs_triton
from sharded_tbe.kernels.cache.select import Pairs
from tests.support import ADAM, assert_same, batch_of, make_module, random_batch, snapshot, train


def cached(device, slots, policy="lfu"):
    cache = Cache(rows=slots, policy=policy)
    return make_module(device, "cached", rows=[2000], dims=[4], cache=cache)


def new_rows(device, steps, count=8):
    return [batch_of([list(range(i * count, (i + 1) * count))], device) for i in range(steps)]


@pytest.mark.parametrize(
    "slots, ahead, batches_per_sweep",
    [(200, 0, 1), (200, 1, 1), (200, 3, 2), (200, 7, 4), (200, 15, 6), (40, 7, 2), (16, 7, 1)],
)
def test_sweeps_grow_with_the_queue_as_far_as_the_slots_allow(
    device, slots, ahead, batches_per_sweep
):
    sweeps = []
    for steps in (36, 60):
        tbe = cached(device, slots)
        train(tbe, new_rows(device, steps), ahead)
        sweeps.append(tbe._runtime.batches.cache.sweeps)
        stats = tbe.cache_stats()
        assert (stats.calls, stats.unique_misses, stats.no_slot) == (steps, 8 * steps, 0)
    assert sweeps[1] - sweeps[0] == 24 // batches_per_sweep


@pytest.mark.parametrize("ahead", [1, 2, 4, 7])
def test_rows_are_fetched_a_step_before_their_batch(ahead):
    tbe, batches = cached("cpu", 200), new_rows("cpu", 30)
    entries = tbe._runtime.storage.buffers.cache.entries
    for batch in batches[:ahead]:
        batch.prefetch(tbe)
    for step, batch in enumerate(batches[:-1]):
        if step + ahead < len(batches):
            batches[step + ahead].prefetch(tbe)
        batch.train(tbe)
        assert (entries[batches[step + 1].indices] >= 0).all()


def test_a_row_that_several_batches_of_a_sweep_miss_is_fetched_once(device):
    tbe = cached(device, 200)
    batches = [batch_of([[i, 100 + i // 3, 100 + i // 3]], device) for i in range(24)]
    train(tbe, batches, ahead=7)
    stats = tbe.cache_stats()
    assert (stats.unique_ids, stats.unique_misses, stats.bytes_moved) == (48, 32, 32 * 16)


@pytest.mark.parametrize("policy", ["lfu", "lru"])
def test_the_row_that_is_needed_latest_is_evicted(device, policy):
    """Five rows take turns at four slots, which is the worst case for both policies."""
    misses = {}
    for ahead in (1, 7):
        # With a frequent row beside them, the batches are too large to share a sweep.
        tbe = cached(device, 5, policy)
        train(tbe, [batch_of([[step % 5, 9]], device) for step in range(65)], ahead)
        misses[ahead] = tbe.cache_stats().unique_misses
    # Looking ahead misses once in three steps, as the batch in training holds a slot too.
    assert misses[7] <= 6 + 60 // 3 < misses[1]


@pytest.mark.parametrize("policy", ["lfu", "lru"])
def test_sweeps_that_outgrow_the_cache_change_no_bit(device, policy):
    """Small batches let sweeps grow, and large ones then find too few slots in them."""
    rows = (3000, 900, 7)
    batches = [random_batch(seed, device, rows=rows, size=40) for seed in range(24)]
    for batch in batches[:8]:
        batch.indices.clamp_(max=1)
    cache = Cache(rows=90, staging_rows=30, policy=policy)
    tbe = make_module(device, "mixed", ADAM, rows=rows, cache=cache)
    hbm = make_module(device, "hbm", ADAM, rows=rows)
    assert_same((train(tbe, batches, ahead=7), snapshot(tbe)), (train(hbm, batches), snapshot(hbm)))
    assert tbe.cache_stats().no_slot > 0


@pytest.mark.parametrize("misses", [301, 1501])
def test_sweeps_with_fewer_and_more_rows_than_pages_move_every_row(device, misses):
    """The table has 625 pages. A sweep with more rows goes through both halves of them at once."""
    shape = {"rows": [40_000], "dims": [256]}
    ids = torch.randperm(40_000, generator=torch.Generator().manual_seed(0))[: 5 * misses]
    batches = [batch_of([part.tolist()], device) for part in ids.split(misses)] * 2
    tbe = make_module(device, "cached", cache=Cache(rows=2 * misses), **shape)
    hbm = make_module(device, "hbm", **shape)
    assert_same((train(tbe, batches, ahead=1), snapshot(tbe)), (train(hbm, batches), snapshot(hbm)))
    assert tbe.cache_stats().write_backs >= 5 * misses


@settings(max_examples=15)
@given(slots=st.integers(10, 150), ahead=st.integers(2, 18), seed=st.integers(0, 1000))
def test_any_depth_equals_hbm(slots, ahead, seed):
    batches = [random_batch(seed + step, size=3) for step in range(22)]
    tbe = make_module("cpu", "cached", cache=Cache(rows=slots))
    hbm = make_module("cpu", "hbm")
    assert_same((train(tbe, batches, ahead), snapshot(tbe)), (train(hbm, batches), snapshot(hbm)))


@pytest.mark.parametrize("between", ["update", "frozen table", "evaluation"])
def test_other_work_between_steps_wastes_no_prefetch(between):
    """Each of these prepares one more batch in every step, or in every second one."""
    batches = [random_batch(seed, size=2) for seed in range(40)]
    tbe = make_module("cpu", "cached", accumulate=2 if between == "update" else 1)
    if between == "frozen table":
        set_trained(tbe, [0], False)
    for batch in batches[:11]:
        batch.prefetch(tbe)
    for step, batch in enumerate(batches):
        if step + 11 < len(batches):
            batches[step + 11].prefetch(tbe)
        batch.train(tbe)
        if between == "evaluation":
            with torch.no_grad():
                random_batch(99, size=2).forward(tbe)
    assert tbe.cache_stats().calls == (60 if between == "update" else 80)


def test_evaluations_leave_the_lists_of_a_sweep_as_they_are():
    """On a GPU, new lists would mean a new graph each time."""
    tbe, batches = cached("cpu", 200), new_rows("cpu", 40)
    train(tbe, batches, ahead=11)
    lists = tbe._runtime.batches.cache.lists
    with torch.no_grad():
        for batch in batches * 3:
            batch.forward(tbe)
    train(tbe, batches, ahead=11)
    assert tbe._runtime.batches.cache.lists is lists


def test_prefetches_that_are_skipped_do_not_hold_later_ones_back():
    tbe, batches = cached("cpu", 200), new_rows("cpu", 12)
    for batch in batches[:8]:
        batch.prefetch(tbe)
    train(tbe, batches[8:10])
    batches[10].prefetch(tbe)
    batches[10].train(tbe)
    batches[11].prefetch(tbe)
    assert (tbe._runtime.storage.buffers.cache.entries[batches[11].indices] >= 0).all()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [0, 1, 129, 70_001, 100_000])
def test_long_lists_are_ordered_as_torch_orders_them(length):
    options = {"rows": [3_000_000], "dims": [128], "cache": Cache(rows=100_000)}
    buffers = make_module("cuda", "cached", **options)._runtime.storage.buffers
    torch.manual_seed(0)
    miss_keys = buffers.cache.slot_keys.random_(3_000_001).flip(0) // 7
    misses, victims = (torch.randperm(100_000, device="cuda").int() for _ in range(2))
    pairs = Pairs(misses, victims, misses.new_tensor([length]))
    expected = order_pairs_torch(buffers, miss_keys, pairs)
    actual = order_pairs_triton(buffers, miss_keys, pairs)
    assert_same((actual.misses[:length], actual.victims[:length]), expected[:2])
