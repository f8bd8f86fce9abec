"""The last step in preparing a batch, after the sort: find the runs, and list their work."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import add, load, store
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
    WorkLists,
    allocate_work,
    store_item,
    store_long_run,
)
from sharded_tbe.kernels.rows import table_of
from sharded_tbe.kernels.tiles import CHUNK, IDS_BLOCK, SHORT_RUN

# A block counts its short runs, pieces and long runs in one scan, as three fields of an int32.
_COUNT_BITS = tl.constexpr(11)
_COUNT_MASK = tl.constexpr((1 << _COUNT_BITS.value) - 1)
assert _COUNT_MASK.value >= IDS_BLOCK
# A search this wide keeps the chain of dependent loads short.
_SEARCH_WAYS = tl.constexpr(128)


class SortedKeys(NamedTuple):
    """The stable sort of `Linearized.keys`, in buffers that the next sort may reuse."""

    keys: Ptr
    order: Ptr  # Each key's position in the batch.


class Prepared(NamedTuple):
    """A batch that is ready for the cache and for the backward pass."""

    keys: Ptr  # Sorted.
    order: Ptr  # Each key's position in the batch.
    grad_offsets: Ptr  # In the order of the keys.
    mean_factors: Ptr  # In the order of the batch.
    work: WorkLists | None  # Only the Triton backward pass needs these.


class _Block(NamedTuple):
    """The sorted ids of one program."""

    first: Tile  # The position of the first.
    first_key: Tile
    position: Tile
    key: Tile


def find_runs_torch(buffers: Buffers, batch: Linearized, sort: SortedKeys) -> Prepared:
    count = batch.grad_offsets.numel()
    keys, order = sort.keys[:count], sort.order[:count]
    grad_offsets = batch.grad_offsets.index_select(0, order)
    return Prepared(keys, order.int(), grad_offsets, batch.mean_factors, work=None)


def find_runs_triton(buffers: Buffers, batch: Linearized, sort: SortedKeys) -> Prepared:
    count, bucket_count = batch.grad_offsets.numel(), len(buffers.layout.buckets)
    counters = batch.counters
    if counters is None:
        counters = sort.keys.new_zeros(bucket_count * COUNTERS.value, dtype=torch.int32)
    out = Prepared(
        keys=sort.keys.new_empty(count),
        order=counters.new_empty(count),
        grad_offsets=batch.grad_offsets.new_empty(count),
        mean_factors=batch.mean_factors,
        work=allocate_work(counters, count),
    )
    _find_runs(
        cdiv(count, IDS_BLOCK),
        buffers.args,
        sort,
        batch.grad_offsets,
        out,
        count,
        bucket_count,
        checked=buffers.checked,
        BLOCK=IDS_BLOCK,
    )
    return out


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
    position = first + tl.arange(0, BLOCK)
    inside = position < id_count
    key, origin = load(sort.keys, position, inside), load(sort.order, position, inside)
    store(out.keys, position, key, inside)
    store(out.order, position, origin, inside)
    store(out.grad_offsets, position, load(grad_offsets, origin, inside), inside)

    block = _Block(first, load(sort.keys, first), position, key)
    last_key = load(sort.keys, tl.minimum(first + BLOCK, id_count) - 1)
    bucket = tl.zeros_like(first)
    while bucket < bucket_count:
        low_key, high_key = load(buffers.bucket_keys, bucket), load(buffers.bucket_keys, bucket + 1)
        if (block.first_key < high_key) & (last_key >= low_key):
            _list_work(buffers, sort.keys, id_count, block, out.work, bucket, low_key, high_key)
        bucket += 1


@triton.jit
def _list_work(
    buffers: BufferArgs,
    keys: Ptr,
    id_count: Tile,
    block: _Block,
    work: WorkLists,
    bucket: Tile,
    low_key: Tile,
    high_key: Tile,
) -> None:
    """List the items of one bucket that end in this block. The lane of an item's last use does."""
    position, key = block.position, block.key
    inside = position < id_count
    live = inside & (key >= low_key) & (key < high_key)
    starts_run = load(keys, position - 1, inside & (position > 0), -1) != key
    ends_run = live & (load(keys, position + 1, position + 1 < id_count, -1) != key)
    # The block's first run may have started in an earlier block.
    first_start = _count_below(keys, block.first, block.first_key)
    run_start = tl.associative_scan(tl.where(starts_run, position, first_start), 0, _larger)
    earlier_uses = position - run_start

    ends_short = ends_run & (earlier_uses < SHORT_RUN)
    ends_piece = (ends_run | (live & (earlier_uses % CHUNK == CHUNK - 1))) & ~ends_short
    ends_long = ends_run & (earlier_uses >= CHUNK)
    kind = tl.where(earlier_uses >= CHUNK, LATER_CHUNK, tl.where(ends_run, WHOLE_RUN, FIRST_CHUNK))

    low, high = _stretch(keys, id_count, low_key, high_key)
    counters = bucket * COUNTERS
    store(work.counters, counters + LOW, low)
    store(work.counters, counters + HIGH, high)

    # The block reserves room in each list with one atomic add.
    ends = _pack_counts(ends_short, ends_piece, ends_long)
    shorts_before, pieces_before, longs_before = _unpack_counts(tl.cumsum(ends, 0) - ends)
    totals = tl.sum(ends)
    shorts, pieces, longs = _unpack_counts(totals)
    short = add(work.counters, counters + SHORT_RUNS, shorts, totals != 0) + shorts_before
    piece = add(work.counters, counters + PIECES, pieces, totals != 0) + pieces_before
    in_chunk = earlier_uses % CHUNK
    item = Item(position - in_chunk, table_of(buffers, key), kind, in_chunk + 1)
    place = tl.where(ends_short, low + short, high - 1 - piece)
    store_item(work, place, item, ends_short | ends_piece)
    if longs != 0:
        first_long = low // CHUNK + add(work.counters, counters + LONG_RUNS, longs, totals != 0)
        store_long_run(work, first_long + longs_before, run_start, earlier_uses + 1, ends_long)


@triton.jit
def _pack_counts(first: Tile, second: Tile, third: Tile) -> Tile:
    upper = second.to(tl.int32) + (third.to(tl.int32) << _COUNT_BITS)
    return first.to(tl.int32) + (upper << _COUNT_BITS)


@triton.jit
def _unpack_counts(packed: Tile) -> tuple[Tile, Tile, Tile]:
    return packed & _COUNT_MASK, packed >> _COUNT_BITS & _COUNT_MASK, packed >> 2 * _COUNT_BITS


@triton.jit
def _stretch(keys: Ptr, count: Tile, low_key: Tile, high_key: Tile) -> tuple[Tile, Tile]:
    """The ends of the stretch of sorted keys in [low_key, high_key)."""
    high = tl.cast(count, tl.int32)
    low = tl.zeros_like(high)
    if low_key > 0:
        low = _count_below(keys, count, low_key)
    if load(keys, count - 1) >= high_key:
        high = _count_below(keys, count, high_key)
    return low, high


@triton.jit
def _count_below(keys: Ptr, count: Tile, key: Tile) -> Tile:
    """How many of the first `count` sorted keys are below `key`."""
    high = tl.cast(count, tl.int32)
    low = tl.zeros_like(high)
    while high > low:
        step = tl.cdiv(high - low, _SEARCH_WAYS)
        probe = low + (tl.arange(0, _SEARCH_WAYS) + 1) * step - 1
        below = (probe < high) & (load(keys, probe, probe < high) < key)
        low += tl.sum(below.to(tl.int32)) * step
        high = tl.minimum(high, low + step - 1)
    return low


@triton.jit
def _larger(a: Tile, b: Tile) -> Tile:
    return tl.maximum(a, b)
