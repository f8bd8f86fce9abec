"""What the cache keeps, what it counts and how large it is."""

import pytest
import torch

from sharded_tbe import Cache, Table, TableBatchedEmbedding
from tests.support import (
    ADAGRAD,
    ADAM,
    assert_same,
    batch_of,
    make_module,
    random_batch,
    snapshot,
    train,
)

POLICIES = ["lfu", "lru"]


def cached(device, slots, policy="lfu", optimizer=ADAGRAD, rows=2000):
    cache = Cache(rows=slots, policy=policy)
    return make_module(device, "cached", optimizer, rows=[rows], dims=[16], cache=cache)


def use(tbe, ids, learn=True):
    """Look up `ids`, and return what that alone added to the statistics."""
    tbe.reset_cache_stats()
    batch = batch_of([list(ids)], tbe.device)
    with torch.set_grad_enabled(learn):
        (batch.train if learn else batch.forward)(tbe)
    return tbe.cache_stats()


def test_counts_of_one_batch_per_table_and_in_total(device):
    tbe = make_module(device, "mixed", cache=Cache(rows=20, staging_rows=20))
    batch_of([[1, 1, 2], [3], [5, 5], [5], [0, 1], [2]], device).train(tbe)
    stats = tbe.cache_stats()
    counts = {
        name: (s.calls, s.requested_ids, s.unique_ids, s.unique_misses, s.no_slot, s.evictions)
        for name, s in {"all": stats, **stats.tables}.items()
    }
    assert counts == {"all": (1, 7, 4, 4, 0, 0), "t0": (1, 4, 3, 3, 0, 0), "t1": (1, 3, 1, 1, 0, 0)}
    assert [s.bytes_moved for s in stats.tables.values()] == [3 * 16 * 4, 12 * 4]
    assert stats.bytes_moved == 3 * 16 * 4 + 12 * 4


@pytest.mark.parametrize("policy", POLICIES)
def test_a_batch_with_no_misses_moves_nothing(device, policy):
    tbe = cached(device, 32, policy)
    assert use(tbe, range(32)).unique_misses == 32
    stats = use(tbe, range(32))
    assert (stats.unique_ids, stats.unique_misses, stats.evictions) == (32, 0, 0)
    assert stats.bytes_moved == 0


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("stride", [1, 32, 61])
def test_any_rows_fit_together(device, policy, stride):
    tbe = cached(device, 32, policy)
    use(tbe, range(0, 32 * stride, stride))
    assert use(tbe, range(0, 32 * stride, stride)).unique_misses == 0


@pytest.mark.parametrize("optimizer, row_bytes", [(ADAGRAD, 64), (ADAM, 192)])
@pytest.mark.parametrize("learn", [False, True])
def test_only_dirty_rows_are_written_back(device, optimizer, row_bytes, learn):
    tbe = cached(device, 8, "lru", optimizer)
    use(tbe, range(8), learn)
    stats = use(tbe, range(8, 16))
    assert (stats.evictions, stats.write_backs) == (8, 8 * learn)
    assert stats.bytes_moved == (8 + 8 * learn) * row_bytes


def test_frozen_rows_are_never_written_back(device):
    tables = [Table("frozen", 99, 16, "cached", cache_rows=8, frozen=True), Table("t", 9, 16)]
    tbe = TableBatchedEmbedding(tables, ADAGRAD, device=device)
    for first in range(0, 40, 8):
        batch_of([list(range(first, first + 8)), [1]], device).train(tbe)
    stats = tbe.cache_stats()
    assert (stats.evictions, stats.write_backs) == (32, 0)


def test_lru_evicts_the_oldest_rows(device):
    tbe = cached(device, 12, "lru")
    for ids in ([0, 1, 2, 3] * 9, range(4, 8), range(8, 12), range(12, 16)):
        use(tbe, ids)
    assert use(tbe, range(4, 16)).unique_misses == 0


@pytest.mark.parametrize("policy, misses", [("lfu", 0), ("lru", 8)])
def test_only_lfu_keeps_hot_rows_through_a_scan(device, policy, misses):
    tbe = cached(device, 16, policy)
    for _ in range(8):
        use(tbe, range(8))
    for first in range(100, 148, 8):
        use(tbe, range(first, first + 8))
    assert use(tbe, range(8)).unique_misses == misses


@pytest.mark.parametrize("learn, uses, evicted", [(True, 3, 1), (True, 11, 0), (False, 3, 0)])
def test_lfu_prefers_to_write_back_into_a_page_that_it_reads(device, learn, uses, evicted):
    """A page holds 1,024 of these rows. Page 0's are used once, and page 1's more often."""
    tbe = cached(device, 64, rows=3000)
    pages = range(8), range(1024, 1032)
    for ids in [*[range(2048, 2096)] * 20, pages[0], *[pages[1]] * uses]:
        use(tbe, ids, learn)
    assert use(tbe, range(1500, 1508), learn).evictions == 8
    assert use(tbe, pages[1 - evicted], learn).unique_misses == 0


def test_rows_do_not_wait_for_ever_for_a_miss_in_their_page(device):
    """After a scan of page 0, page 1's rows take turns, and each is used less than the credit."""
    tbe = cached(device, 64)
    use(tbe, range(64))
    misses = [use(tbe, range(first, first + 8)).unique_misses for first in [1024, 1032, 1040] * 4]
    assert misses[-6:] == [0] * 6


def test_lfu_follows_drift(device):
    """The new hot rows come in two halves, so they stay only by outranking the old ones."""
    tbe = cached(device, 16)
    for _ in range(150):
        use(tbe, list(range(8)) * 8)
    halves = [list(range(100, 108)) * 8, list(range(108, 116)) * 8]
    misses = [use(tbe, halves[step % 2]).unique_misses for step in range(100)]
    assert misses[3] > 0
    assert misses[-10:] == [0] * 10


@pytest.mark.parametrize("policy", POLICIES)
def test_hit_rate_recovers_after_an_oversized_batch(device, policy):
    tbe = cached(device, 32, policy)
    use(tbe, range(24))
    assert use(tbe, range(1000, 2000)).no_slot == 1000 - 32
    use(tbe, range(24))
    assert use(tbe, range(24)).unique_misses == 0


def test_the_most_used_rows_of_an_oversized_batch_are_admitted(device):
    tbe = cached(device, 8)
    hot = list(range(500, 508))
    use(tbe, list(range(0, 1000, 11)) + hot * 20)
    assert use(tbe, hot).unique_misses == 0


@pytest.mark.parametrize("policy", POLICIES)
def test_a_row_in_every_prefetched_batch_is_not_shut_out(device, policy):
    """The hot rows first arrive when every slot is pinned, and are in flight from then on."""
    tbe, hbm = cached(device, 32, policy), make_module(device, rows=[2000], dims=[16])
    batches = [batch_of([list(range(100, 132))], device)]
    batches += [batch_of([list(range(16))], device, seed) for seed in range(40)]
    batches[0].prefetch(tbe)
    for step in range(40):
        if step == 35:
            tbe.reset_cache_stats()
        batches[step + 1].prefetch(tbe)
        assert_same(batches[step].train(tbe), batches[step].train(hbm))
    stats = tbe.cache_stats()
    assert (stats.unique_ids, stats.unique_misses, stats.no_slot) == (5 * 16, 0, 0)
    assert_same(snapshot(tbe), snapshot(hbm))


def test_lfu_misses_less_than_lru_on_skewed_ids(device):
    generator = torch.Generator().manual_seed(0)
    ids = torch.multinomial(torch.arange(1, 2001) ** -1.05, 100 * 100, True, generator=generator)
    misses = {}
    for policy in POLICIES:
        tbe = cached(device, 200, policy)
        train(tbe, [batch_of([bag], device) for bag in ids.view(100, 100).tolist()])
        misses[policy] = tbe.cache_stats().unique_misses
    assert misses["lfu"] < 0.95 * misses["lru"]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_warming_loads_the_most_frequent_rows(device, policy, form):
    tbe, hbm = cached(device, 8, policy), make_module(device, rows=[2000], dims=[16])
    ids, counts = torch.arange(100, 120), torch.tensor([1] * 12 + [90] * 8)
    dense = torch.zeros(2000, dtype=torch.int64).index_put((ids,), counts)
    tbe.warm_cache({"t0": dense if form == "dense" else (ids, counts)})
    assert use(tbe, range(112, 120)).unique_misses == 0
    use(hbm, range(112, 120))
    assert_same(snapshot(tbe), snapshot(hbm))


@pytest.mark.parametrize(
    "frequencies, message",
    [
        ({"t9": torch.ones(2000)}, "t9"),
        ({"t0": torch.ones(7)}, "t0"),
        ({"t0": (torch.tensor([2000]), torch.tensor([1]))}, "t0"),
    ],
)
def test_warming_refuses_bad_frequencies(frequencies, message):
    with pytest.raises(ValueError, match=message):
        cached("cpu", 8).warm_cache(frequencies)


def test_tables_share_their_slots(device):
    tables = [Table(name, 100, 16, "cached", 0.1) for name in "ab"]
    tbe = TableBatchedEmbedding(tables, ADAGRAD, device=device)
    assert tbe.memory().cache_slots == 20
    train(tbe, [batch_of([list(range(20)), []], device)] * 2)
    assert tbe.cache_stats().unique_misses == 20


def test_uvm_without_staging_has_no_cache(device):
    tbe = make_module(device, "uvm", cache=Cache(staging_rows=0))
    random_batch(0, device).train(tbe)
    assert (tbe.memory().cache_bytes, tbe.memory().cache_slots) == (0, 0)


@pytest.mark.parametrize("optimizer", [ADAGRAD, ADAM])
@pytest.mark.parametrize("budget", [3_000, 9_999])
def test_a_size_in_bytes_includes_the_bookkeeping(optimizer, budget):
    memory = make_module("meta", "cached", optimizer, cache=Cache(bytes=budget)).memory()
    assert budget - 256 < memory.cache_bytes <= budget


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [ADAGRAD, ADAM])
def test_reported_device_memory_is_what_is_allocated(optimizer):
    before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    tbe = make_module("cuda", "mixed", optimizer, rows=[2_000_000, 1_000_000, 300_000])
    allocated = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
    assert allocated == pytest.approx(tbe.memory().device_bytes, rel=0.02)
