"""Prepares a batch once, for the cache and the backward pass: ids to keys, one sort, runs.

A *run* is the stretch of sorted ids that use one row. An id's *source* is where its gradient
starts in the output's gradient, in units of `Layout.vector` elements.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import add, halvings, last_at_most, load, store
from sharded_tbe.kernels.launch import Aligned, Kernel, Long, Ptr, Tile, cdiv
from sharded_tbe.kernels.layout import (
    BAGS,
    FIRST_BAG,
    KEY,
    OUT,
    OUT_STRIDE,
    PLACE,
    ROWS,
    SEGMENT,
    TABLE,
    Ids,
)
from sharded_tbe.kernels.lookup.bounds import check_bags, check_ids, stretches
from sharded_tbe.kernels.rows import Store, table_of
from sharded_tbe.kernels.tiles import CHUNK, IDS_BLOCK, SHORT_RUN

# A bucket's line of counters: its stretch of the sorted ids, and the lengths of its three lists.
LOW, HIGH, SHORTS, PIECES, LONGS, COUNTERS = (tl.constexpr(i) for i in range(6))
# An item of work is (first position, table << 10 | kind << 8 | uses).
WHOLE, FIRST_CHUNK, LATER_CHUNK = (tl.constexpr(i) for i in range(3))


@dataclass
class Uses:
    """Each id's key, source and share of its bag's mean, in the batch's order."""

    keys: torch.Tensor  # perhaps padded with `no_key`
    sources: torch.Tensor
    shares: torch.Tensor | None = None
    counters: torch.Tensor | None = None  # zeroed on the way, which saves a launch


@dataclass
class Prepared:
    keys: torch.Tensor  # sorted
    sources: torch.Tensor  # in the order of the keys
    order: torch.Tensor  # each key's position in the batch
    shares: torch.Tensor | None  # in the batch's order
    # Lists of work for the Triton backward, all in a bucket's own stretch: `items` has short
    # runs from the front and pieces of longer ones from the back; `longs` has (start, uses).
    work: tuple[torch.Tensor, ...] = ()  # counters, items, longs


def _empty_uses(rows: Store, ids: Ids) -> Uses:
    layout, count = rows.layout, ids.indices.numel()
    wide = math.prod(layout.output_shape(ids)) // layout.vector >= 2**31
    new = ids.indices.new_empty
    return Uses(
        rows.sorter.buffer(count),
        new(count, dtype=torch.int64 if wide else torch.int32),
        new(count, dtype=torch.float32) if layout.pooling == "mean" else None,
    )


def linearize_torch(rows: Store, ids: Ids) -> Uses:
    layout, uses = rows.layout, _empty_uses(rows, ids)
    uses.keys.fill_(layout.no_key)
    uses.sources.zero_()
    if uses.shares is not None:
        uses.shares.zero_()
    for place, span, picks, live, offsets, out, stride in stretches(layout, ids):
        keys = picks + place.key
        uses.keys[span] = keys if live is None else keys.where(live, layout.no_key)
        lengths = offsets.diff()
        if layout.pooling == "none":
            sources = torch.arange(span.start, span.stop) * (place.dim // layout.vector)
        else:
            firsts = out // layout.vector + stride // layout.vector * torch.arange(len(lengths))
            sources = firsts.repeat_interleave(lengths)
        uses.sources[span] = sources
        if uses.shares is not None:
            uses.shares[span] = (1 / lengths.float()).repeat_interleave(lengths)
    return uses


def linearize_triton(rows: Store, ids: Ids) -> Uses:
    layout, segments, uses = rows.layout, ids.segments, _empty_uses(rows, ids)
    counters, size = len(layout.buckets) * COUNTERS.value, uses.keys.numel()
    uses.counters = uses.keys.new_empty(counters, dtype=torch.int32)
    _linearize(
        cdiv(max(size, counters), IDS_BLOCK), uses.keys, uses.sources, uses.shares, uses.counters,
        rows.bound, ids.indices, ids.offsets, segments.array, ids.indices.numel(), size, counters,
        segments.bags, len(segments.lines), segments.most_bags, layout.no_key, layout.max_dim,
        checked=rows.checked, VECTOR=layout.vector, POOLED=layout.pooling != "none",
        BLOCK=IDS_BLOCK,
    )  # fmt: skip
    return uses


def group_torch(rows: Store, uses: Uses) -> Prepared:
    keys, order = uses.keys.sort(stable=True)
    return Prepared(keys, uses.sources.index_select(0, order), order.int(), uses.shares)


def group_triton(rows: Store, uses: Uses) -> Prepared:
    keys, order = rows.sorter.sort(uses.keys)
    count, buckets, counters = uses.sources.numel(), len(rows.layout.buckets), uses.counters
    if counters is None:
        counters = keys.new_zeros(buckets * COUNTERS.value, dtype=torch.int32)
    work = counters, counters.new_empty(2 * count), counters.new_empty(2 * (count // CHUNK + 1))
    batch = Prepared(
        keys.new_empty(count), uses.sources.new_empty(count), counters.new_empty(count),
        uses.shares, work,
    )  # fmt: skip
    _find_runs(
        cdiv(count, IDS_BLOCK), rows.bound, keys, order, uses.sources, batch.keys, batch.order,
        batch.sources, *work, count, buckets, checked=rows.checked, SHORT_RUN=SHORT_RUN,
        CHUNK=CHUNK, BLOCK=IDS_BLOCK,
    )  # fmt: skip
    return batch


@triton.jit
def segment_of_bag(segments: Ptr, lines: Tile, bag: Tile) -> Tile:
    return last_at_most(segments, FIRST_BAG, lines, lines, bag, SEGMENT) * SEGMENT


@triton.jit
def segment_of_id(
    offsets: Ptr, segments: Ptr, lines: Tile, bags: Tile, at: Tile, live: Tile
) -> Tile:
    """The line of the segment that holds each position, and whether any bag does."""
    line = at * 0
    for _ in range(halvings(lines)):
        half = lines // 2
        probe = line + half * SEGMENT
        line = tl.where(load(offsets, load(segments, probe + FIRST_BAG)) <= at, probe, line)
        lines -= half
    live = live & (at >= load(offsets, bags * 0)) & (at < load(offsets, bags))
    return line, live & (load(segments, line + BAGS) > 0)


@Kernel
def _linearize(
    keys: Ptr, sources: Ptr, shares: Ptr, counters: Ptr, rows: Aligned, indices: Ptr,
    offsets: Ptr, segments: Ptr, ids: int, padded: int, counted: int, bags: int, lines: int,
    most_bags: int, no_key: Long, dim: int,
    VECTOR: tl.constexpr, POOLED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < ids
    given = load(indices, at, inside)
    line, live = segment_of_id(offsets, segments, lines, bags, at, inside)
    place = load(segments, line + TABLE) * PLACE
    row, used, _ = check_ids(given, load(rows.places, place + ROWS), live)
    store(keys, at, tl.where(used, load(rows.places, place + KEY) + row, no_key), at < padded)
    store(counters, at, 0, at < counted)
    if POOLED:
        first = load(segments, line + FIRST_BAG).to(tl.int32)
        bag = last_at_most(
            offsets, first, load(segments, line + BAGS).to(tl.int32), most_bags, at, 1
        )
        source = load(segments, line + OUT) + bag * load(segments, line + OUT_STRIDE)
        if shares is not None:
            length = check_bags(offsets, first + bag, live, ids, bags)[1]
            store(shares, at, 1 / tl.maximum(length, 1).to(tl.float32), inside)
    else:
        source = at.to(tl.int64) * dim
    store(sources, at, source // VECTOR, inside)


@triton.jit
def _count_below(keys: Ptr, count: Tile, key: Tile) -> Tile:
    """How many sorted keys are below `key`. A 128-way search keeps the chain of loads short."""
    low = count * 0
    high = count
    while high > low:
        step = tl.cdiv(high - low, 128)
        probe = low + (tl.arange(0, 128) + 1) * step - 1
        below = (probe < high) & (load(keys, probe, probe < high) < key)
        low += tl.sum(below.to(tl.int32)) * step
        high = tl.minimum(high, low + step - 1)
    return low


@triton.jit
def _larger(a: Tile, b: Tile) -> Tile:
    return tl.maximum(a, b)


@Kernel
def _find_runs(
    rows: Aligned, keys: Ptr, order: Ptr, sources: Ptr, kept_keys: Ptr, kept_order: Ptr,
    kept_sources: Ptr, counters: Ptr, items: Ptr, longs: Ptr, ids: int, buckets: int,
    SHORT_RUN: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Copy the sort's results out of its buffers, and list the backward's work."""
    first = tl.program_id(0) * BLOCK
    at = first + tl.arange(0, BLOCK)
    inside = at < ids
    key, position = load(keys, at, inside), load(order, at, inside)
    store(kept_keys, at, key, inside)
    store(kept_order, at, position, inside)
    store(kept_sources, at, load(sources, position, inside), inside)
    first_key, last_key = load(keys, first), load(keys, tl.minimum(first + BLOCK, ids) - 1)
    bucket = buckets * 0
    while bucket < buckets:
        low_key, high_key = load(rows.edges, bucket), load(rows.edges, bucket + 1)
        if (first_key < high_key) & (last_key >= low_key):
            _list_runs(
                rows, keys, counters, items, longs, ids, bucket, low_key, high_key, first,
                first_key, at, key, SHORT_RUN, CHUNK,
            )  # fmt: skip
        bucket += 1


@triton.jit
def _list_runs(
    rows: Aligned, keys: Ptr, counters: Ptr, items: Ptr, longs: Ptr, ids: Tile, bucket: Tile,
    low_key: Tile, high_key: Tile, first: Tile, first_key: Tile, at: Tile, key: Tile,
    SHORT_RUN: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """The order of a list varies from run to run, and no result depends on it."""
    inside = at < ids
    live = inside & (key >= low_key) & (key < high_key)
    head = load(keys, at - 1, inside & (at > 0), -1) != key
    tail = live & (load(keys, at + 1, at + 1 < ids, -1) != key)
    carried = _count_below(keys, first, first_key)
    start = tl.associative_scan(tl.where(head, at, carried), 0, _larger)
    before = at - start  # uses of this row before this one
    short = tail & (before < SHORT_RUN)
    piece = (tail | (live & (before % CHUNK == CHUNK - 1))) & ~short
    long = tail & (before >= CHUNK)
    kind = tl.where(before >= CHUNK, LATER_CHUNK, tl.where(tail, WHOLE, FIRST_CHUNK))

    low, high = ids * 0, ids
    if low_key > 0:
        low = _count_below(keys, ids, low_key)
    if load(keys, ids - 1) >= high_key:
        high = _count_below(keys, ids, high_key)
    line = bucket * COUNTERS
    store(counters, line + LOW, low)
    store(counters, line + HIGH, high)
    packed = short.to(tl.int32) + (piece.to(tl.int32) << 11) + (long.to(tl.int32) << 22)
    ranks = tl.cumsum(packed, 0) - packed
    totals = tl.sum(packed)
    shorts = add(counters, line + SHORTS, totals & 2047, totals != 0) + (ranks & 2047)
    pieces = add(counters, line + PIECES, totals >> 11 & 2047, totals != 0) + (ranks >> 11 & 2047)
    item = tl.where(short, low + shorts, high - 1 - pieces).to(tl.int64) * 2
    code = table_of(rows, key) << 10 | kind << 8 | before % CHUNK + 1
    store(items, item, at - before % CHUNK, short | piece)
    store(items, item + 1, code, short | piece)
    if totals >> 22 != 0:
        entry = (low // CHUNK + add(counters, line + LONGS, totals >> 22, totals != 0)) * 2
        store(longs, entry + (ranks >> 22) * 2, start, long)
        store(longs, entry + (ranks >> 22) * 2 + 1, before + 1, long)
