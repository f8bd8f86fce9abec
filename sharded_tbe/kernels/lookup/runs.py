"""The last step in preparing a batch, after the sort: find the runs, and list their work."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import add, count_below, load, store
from sharded_tbe.kernels.buffers import BufferArgs, Buffers
from sharded_tbe.kernels.launch import Ptr, Tile, cdiv, kernel
from sharded_tbe.kernels.lookup.linearize import Linearized
from sharded_tbe.kernels.lookup.work import (
    COUNTERS,
    FIRST_CHUNK,
    HIGH,
    LATER_CHUNK,
    LONG_RUNS,
    LOW,
    PIECES,
    SHORT_RUNS,
    WHOLE_RUN,
    Item,
    LongRun,
    WorkLists,
    allocate_work,
    counter,
    store_item,
    store_long_run,
)
from sharded_tbe.kernels.rows import table_of_sorted
from sharded_tbe.kernels.tiles import CHUNK, FEW_REGISTERS, SHORT_RUN, SORTED_BLOCK, SORTED_WARPS

# A block counts its short runs, pieces and long runs in one scan, as three fields of an int32.
_COUNT_BITS = tl.constexpr(11)
_COUNT_MASK = tl.constexpr((1 << _COUNT_BITS.value) - 1)
assert _COUNT_MASK.value >= SORTED_BLOCK


class SortedKeys(NamedTuple):
    """The stable sort of `Linearized.keys`."""

    keys: Ptr
    order: Ptr  # Each key's position in the batch.


class Prepared(NamedTuple):
    """A batch that is ready for the cache and for the backward pass."""

    keys: Ptr  # Sorted.
    order: Ptr  # Each key's position in the batch.
    grad_offsets: Ptr  # In the order of the keys.
    mean_factors: Ptr  # In the order of the batch.
    work: WorkLists  # Only the Triton backward pass needs these.

    def without_padding(self, count: int) -> Prepared:
        """That of a batch of `count` ids. The sort is stable, so it leaves the padding last."""
        keys, order, offsets, factors = (None if x is None else x[:count] for x in self[:-1])
        return Prepared(keys, order, offsets, factors, self.work)


def allocate_prepared(buffers: Buffers, batch: Linearized) -> Prepared:
    count = batch.keys.numel()
    return Prepared(
        keys=torch.empty_like(batch.keys),
        order=torch.empty_like(batch.keys, dtype=torch.int32),
        grad_offsets=torch.empty_like(batch.grad_offsets),
        mean_factors=batch.mean_factors,
        work=allocate_work(count, len(buffers.layout.buckets), buffers.device),
    )


def find_runs_torch(buffers: Buffers, batch: Linearized, sort: SortedKeys, out: Prepared) -> None:
    out.keys.copy_(sort.keys)
    out.order.copy_(sort.order)
    torch.index_select(batch.grad_offsets, 0, sort.order, out=out.grad_offsets)


def find_runs_triton(buffers: Buffers, batch: Linearized, sort: SortedKeys, out: Prepared) -> None:
    count, buckets, checked = sort.keys.numel(), len(buffers.layout.buckets), buffers.checked
    _find_buckets(buckets, buffers.args, sort.keys, count, out.work, warps=1, checked=checked)
    _find_runs(
        cdiv(count, SORTED_BLOCK),
        buffers.args,
        sort,
        batch.grad_offsets,
        out,
        count,
        buckets,
        warps=SORTED_WARPS,
        registers=FEW_REGISTERS,
        checked=checked,
        BLOCK=SORTED_BLOCK,
    )


@kernel
def _find_buckets(buffers: BufferArgs, keys: Ptr, id_count: int, work: WorkLists) -> None:
    """A program finds one bucket's stretch of the sorted keys, and empties its lists."""
    bucket = tl.program_id(0)
    low = count_below(keys, 0, id_count, load(buffers.bucket_keys, bucket), 1)
    high = count_below(keys, 0, id_count, load(buffers.bucket_keys, bucket + 1), 1)
    counters = bucket * COUNTERS
    store(work.counters, counters + LOW, low)
    store(work.counters, counters + HIGH, high)
    store(work.counters, counters + SHORT_RUNS, 0)
    store(work.counters, counters + PIECES, 0)
    store(work.counters, counters + LONG_RUNS, 0)


class _Block(NamedTuple):
    """The sorted ids of one program."""

    position: Tile
    table: Tile
    run_start: Tile
    ends_run: Tile


@kernel
def _find_runs(
    buffers: BufferArgs,
    sort: SortedKeys,
    grad_offsets: Ptr,
    out: Prepared,
    id_count: int,
    bucket_count: int,
    BLOCK: tl.constexpr,
) -> None:
    """Copy the sort's results out of its buffers, and list the work of each bucket."""
    first = tl.program_id(0) * BLOCK
    stop = tl.minimum(first + BLOCK, id_count)
    position = first + tl.arange(0, BLOCK)
    inside = position < id_count
    key, origin = load(sort.keys, position, inside), load(sort.order, position, inside)
    store(out.keys, position, key, inside)
    store(out.order, position, origin, inside)
    store(out.grad_offsets, position, load(grad_offsets, origin, inside), inside)

    first_key, first_start = load(sort.keys, first), first
    if load(sort.keys, first - 1, first > 0, -1) == first_key:  # Its run began in an earlier block.
        first_start = count_below(sort.keys, 0, first, first_key, 1)
    starts_run = load(sort.keys, position - 1, inside & (position > 0), -1) != key
    block = _Block(
        position=position,
        table=table_of_sorted(buffers, key, first_key, load(sort.keys, stop - 1)),
        run_start=tl.associative_scan(tl.where(starts_run, position, first_start), 0, _larger),
        ends_run=load(sort.keys, position + 1, position + 1 < id_count, -1) != key,
    )
    bucket = tl.zeros_like(first)
    while bucket < bucket_count:
        low, high = counter(out.work, bucket, LOW), counter(out.work, bucket, HIGH)
        if (low < stop) & (high > first):
            _list_work(block, out.work, bucket, low, high)
        bucket += 1


@triton.jit
def _list_work(block: _Block, work: WorkLists, bucket: Tile, low: Tile, high: Tile) -> None:
    """List the items of one bucket that end in this block. The lane of an item's last use does."""
    live = (block.position >= low) & (block.position < high)
    ends_run = live & block.ends_run
    earlier_uses = block.position - block.run_start
    ends_short = ends_run & (earlier_uses < SHORT_RUN)
    ends_piece = (ends_run | (live & (earlier_uses % CHUNK == CHUNK - 1))) & ~ends_short
    ends_long = ends_run & (earlier_uses >= CHUNK)
    kind = tl.where(earlier_uses >= CHUNK, LATER_CHUNK, tl.where(ends_run, WHOLE_RUN, FIRST_CHUNK))

    # The block reserves room in each list with one atomic add.
    counters = bucket * COUNTERS
    ends = _pack_counts(ends_short, ends_piece, ends_long)
    shorts_before, pieces_before, longs_before = _unpack_counts(tl.cumsum(ends, 0) - ends)
    shorts, pieces, longs = _unpack_counts(tl.sum(ends))
    short = add(work.counters, counters + SHORT_RUNS, shorts, shorts != 0) + shorts_before
    piece = add(work.counters, counters + PIECES, pieces, pieces != 0) + pieces_before
    in_chunk = earlier_uses % CHUNK
    item = Item(block.position - in_chunk, block.table, kind, in_chunk + 1)
    place = tl.where(ends_short, low + short, high - 1 - piece)
    store_item(work, place, item, ends_short | ends_piece)
    if longs != 0:
        first_long = low // CHUNK + add(work.counters, counters + LONG_RUNS, longs, longs != 0)
        run = LongRun(block.run_start, block.table, earlier_uses + 1)
        store_long_run(work, first_long + longs_before, run, ends_long)


@triton.jit
def _pack_counts(first: Tile, second: Tile, third: Tile) -> Tile:
    upper = second.to(tl.int32) + (third.to(tl.int32) << _COUNT_BITS)
    return first.to(tl.int32) + (upper << _COUNT_BITS)


@triton.jit
def _unpack_counts(packed: Tile) -> tuple[Tile, Tile, Tile]:
    return packed & _COUNT_MASK, packed >> _COUNT_BITS & _COUNT_MASK, packed >> 2 * _COUNT_BITS


@triton.jit
def _larger(a: Tile, b: Tile) -> Tile:
    return tl.maximum(a, b)
