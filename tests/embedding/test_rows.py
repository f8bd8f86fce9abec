"""Rows by id, against whole-table views of the same tables in device memory."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sharded_tbe import Cache, Table, TableBatchedEmbedding, errors
from sharded_tbe.checkpoint import table_shards
from tests.support import (
    ADAGRAD,
    ADAM,
    DIMS,
    PLACEMENTS,
    ROWS,
    assert_same,
    make_module,
    random_batch,
    snapshot,
    train,
)

SMALL = Cache(rows=20, staging_rows=6)


def trained_pair(device, placement, optimizer=ADAM, **options):
    """A module with dirty slots and two batches in flight, and its twin in device memory."""
    tbe = make_module(device, placement, optimizer, cache=SMALL, **options)
    twin = make_module(device, "hbm", optimizer, **options)
    batches = [random_batch(seed, device) for seed in range(6)]
    for module in (tbe, twin):
        train(module, batches[:4], ahead=1)
    for batch in batches[4:]:
        batch.prefetch(tbe)
    return tbe, twin, batches[4:]


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("optimizer", [ADAM, ADAGRAD], ids=["adam", "adagrad"])
def test_rows_and_state_are_read_wherever_they_are(device, placement, optimizer):
    tbe, twin, _ = trained_pair(device, placement, optimizer)
    views = zip(twin.split_embedding_weights(), twin.get_optimizer_state(), strict=True)
    for table, (weights, state) in zip(twin.tables, views, strict=True):
        ids = torch.arange(table.rows).flip(0).repeat(2)
        rows = tbe.read_rows(table.name, ids)
        assert rows.device == tbe.device
        assert_same(rows, weights[ids])
        assert_same(tbe.read_row_state(table.name, ids), {k: v[ids] for k, v in state.items()})
        chunks = list(tbe.iter_rows(table.name, chunk_rows=40))
        assert max(len(ids) for ids, _ in chunks) <= 40
        all_ids, values = map(torch.cat, zip(*chunks, strict=True))
        assert_same((all_ids, values), (torch.arange(table.rows), weights))


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("flushed", [False, True])
def test_written_rows_are_what_training_goes_on_from(device, placement, dtype, flushed):
    tbe, twin, batches = trained_pair(device, placement, weights_dtype=dtype)
    if flushed:
        tbe.flush()
    for number, table in enumerate(tbe.tables):
        ids = torch.arange(0, table.rows, 2)
        values = torch.linspace(-1, 1, len(ids) * table.dim).view(-1, table.dim)
        tbe.write_rows(table.name, ids, values, {"exp_avg": values / 4, "exp_avg_sq": 0})
        twin.split_embedding_weights()[number][ids] = values.to(device, dtype)
        twin.get_optimizer_state()[number]["exp_avg"][ids] = values.to(device) / 4
        twin.get_optimizer_state()[number]["exp_avg_sq"][ids] = 0
    assert_same(*[(train(module, batches), snapshot(module)) for module in (tbe, twin)])


@given(data=st.data())
def test_any_order_of_steps_reads_and_writes(data):
    tbe, twin = make_module("cpu", "mixed", cache=SMALL), make_module("cpu", "hbm")
    for seed in range(8):
        number = data.draw(st.integers(0, len(ROWS) - 1))
        ids = data.draw(st.lists(st.integers(0, min(ROWS[number], 12) - 1), unique=True))
        batch = random_batch(seed)
        batch.prefetch(tbe)
        if data.draw(st.booleans()):
            tbe.write_rows(f"t{number}", ids, seed)
            twin.split_embedding_weights()[number][ids] = seed
        assert_same(tbe.read_rows(f"t{number}", ids), twin.split_embedding_weights()[number][ids])
        if data.draw(st.booleans()):
            assert_same(batch.train(tbe), batch.train(twin))
    assert_same(snapshot(tbe), snapshot(twin))


def test_reading_and_writing_leave_the_cache_alone(device):
    tbe, _, _ = trained_pair(device, "cached")
    cache = tbe._runtime.storage.buffers.cache
    stats = tbe.cache_stats()
    dirty, keys = cache.dirty.clone(), cache.slot_keys.clone()
    tbe.write_rows("t0", [0, 96], tbe.read_rows("t0", [1, 2]))
    list(tbe.iter_rows("t1"))
    assert dirty.any() and (cache.dirty >= dirty).all()
    assert cache.slot_keys.equal(keys) and tbe.cache_stats() == stats
    assert not tbe._runtime.batches.cache.stale


def test_a_shard_reads_the_rows_of_later_steps(device):
    tbe, twin, batches = trained_pair(device, "cached")
    shard, *_ = table_shards(tbe)
    for module in (tbe, twin):
        train(module, batches)
    assert_same(shard.read_rows(torch.arange(ROWS[0])), twin.split_embedding_weights()[0])


def test_tables_without_a_fused_optimizer_and_frozen_ones():
    tables = [Table("a", 5, 4, "uvm"), Table("b", 5, 4, frozen=True)]
    for optimizer in (None, ADAM):
        tbe = TableBatchedEmbedding(tables, optimizer, device="cpu")
        tbe.write_rows("b", [3], [[1, 2, 3, 4]])
        tbe.write_rows("a", [1], 7)
        assert tbe.read_row_state("b", [3]) == {}
        out = tbe(torch.tensor([1, 3]), torch.tensor([0, 1, 2]))
        assert out.tolist() == [[7, 7, 7, 7, 1, 2, 3, 4]]


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        (("t9", [0], 0), ValueError, "'t9'"),
        (("t0", [0, ROWS[0]], 0), IndexError, f"'t0': id {ROWS[0]} is outside"),
        (("t0", [-1], 0), IndexError, "id -1"),
        (("t0", [0.5], 0), ValueError, "'t0': ids must"),
        (("t0", [1, 1], 0), ValueError, "distinct"),
        (("t0", [1], torch.zeros(1, DIMS[0] + 1)), ValueError, "values must have shape"),
        (("t0", [1], 0, {"sum": torch.zeros(1, 2)}), ValueError, "state 'sum' must have shape"),
        (("t0", [1], 0, {"sums": 0}), ValueError, "did you mean 'sum'"),
    ],
)
def test_a_bad_write_is_named_and_changes_nothing(arguments, error, words):
    tbe = make_module("cpu", "mixed")
    before = snapshot(tbe)
    with pytest.raises(error, match=words) as raised:
        tbe.write_rows(*arguments)
    assert isinstance(raised.value, errors.UserError)
    assert_same(snapshot(tbe), before)
