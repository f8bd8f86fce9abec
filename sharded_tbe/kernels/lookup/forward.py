"""The forward pass. It checks ids as it reads them, and needs no prepared batch."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.batch import (
    BAGS,
    FIRST_BAG,
    OUTPUT_OFFSET,
    OUTPUT_STRIDE,
    TABLE,
    BatchArgs,
    BucketSegments,
    Ids,
    segment_field,
    segment_of_bag,
    segment_of_id,
)
from sharded_tbe.kernels.buffers import BufferArgs, Buffers
from sharded_tbe.kernels.groups import BucketGroup
from sharded_tbe.kernels.launch import Aligned, Ptr, Several, Tile, cdiv, kernel
from sharded_tbe.kernels.layout import ROWS
from sharded_tbe.kernels.lookup.bounds import (
    BAD_BAGS,
    BAD_IDS,
    CheckedBags,
    Faults,
    check_bags,
    check_ids,
    checked_segments,
    report,
)
from sharded_tbe.kernels.rows import (
    Located,
    TableInfo,
    locate,
    read,
    show_alignment,
    table_field,
    table_info,
)
from sharded_tbe.kernels.tiles import Tiles, tiles

_KEPT_GRIDS = 256


def forward_torch(
    buffers: Buffers,
    ids: Ids,
    sample_weights: torch.Tensor | None,
    out: torch.Tensor,
    faults: Faults | None,
) -> None:
    """Fill `out` with each bag's pooled rows, or without pooling with each id's row."""
    layout = buffers.layout
    if layout.pooling == "none":
        out.zero_()
    for segment, table, span, rows, live, offsets in checked_segments(layout, ids, faults):
        lengths = offsets.diff()
        factors = None if sample_weights is None else sample_weights[span]
        if live is not None:
            rows, offsets = rows[live], F.pad(live.cumsum(0), (1, 0))[offsets]
            factors = None if factors is None else factors[live]
        weights = buffers.home(buffers.weights, table)
        if table.cached or weights.dtype != torch.float32:
            distinct, rows = rows.unique(return_inverse=True)
            weights = Located(buffers, table, distinct).read(buffers.weights).float()

        if layout.pooling != "none":
            pooled = F.embedding_bag(
                rows,
                weights,
                offsets,
                mode="sum",
                per_sample_weights=factors,
                include_last_offset=True,
            )
            if layout.pooling == "mean":
                pooled /= lengths.clamp(min=1)[:, None]
            strides = (segment.output_stride, 1)
            out.as_strided(pooled.shape, strides, segment.output_offset).copy_(pooled)
        elif live is None and out.dtype == weights.dtype:
            torch.index_select(weights, 0, rows, out=out[span])
        else:
            out[span][slice(None) if live is None else live] = weights[rows].to(out.dtype)


def forward_triton(
    buffers: Buffers,
    ids: Ids,
    sample_weights: torch.Tensor | None,
    out: torch.Tensor,
    faults: Faults | None,
) -> None:
    layout, batch = buffers.layout, ids.args()
    if layout.pooling == "none":
        width = layout.buckets[0].width  # All the tables have one dim.
        block = tiles(width).gathered
        _gather(
            cdiv(max(batch.id_count, batch.bag_count), block),
            buffers.args,
            batch,
            out,
            faults,
            layout.max_dim,
            checked=buffers.checked,
            BLOCK=block,
            WIDTH=width,
        )
        return
    ids.segments.note_pooling(ids.offsets)
    for group in buffers.groups:
        grids = _pool_grids(group, ids.segments.by_bucket)
        _pool(
            grids[0].stop,
            buffers.args,
            batch,
            _Pooling(sample_weights, out, faults),  # type: ignore[arg-type]
            group.args,
            grids,
            warps=group.warps,
            checked=buffers.checked,
            MEAN=layout.pooling == "mean",
        )


class _Pooling(NamedTuple):
    """What the programs of `_pool` share beside the batch."""

    sample_weights: Ptr
    out: Aligned
    faults: Faults


class _PoolGrid(NamedTuple):
    """The programs of `_pool` that serve one bucket, and how they map onto its segments."""

    first: int
    stop: int
    first_segment: int
    programs_per_segment: int


@lru_cache(maxsize=_KEPT_GRIDS)
def _pool_grids(group: BucketGroup, by_bucket: tuple[BucketSegments, ...]) -> tuple[_PoolGrid, ...]:
    """The widest bucket starts first, as its programs take longest."""
    grids: list[_PoolGrid] = []
    first = 0
    for bucket, tile in zip(reversed(group.buckets), reversed(group.tiles), strict=True):
        segments = by_bucket[bucket]
        programs_per_segment = cdiv(segments.most_bags, tile.bags)
        stop = first + programs_per_segment * segments.length
        grids.insert(0, _PoolGrid(first, stop, segments.first, programs_per_segment))
        first = stop
    return tuple(grids)


class _Bags(NamedTuple):
    """The bags of one program, and the table that they read."""

    stretches: CheckedBags
    table: TableInfo
    table_rows: Tile


@triton.jit
def _add_nth_rows(
    buffers: BufferArgs,
    batch: BatchArgs,
    sample_weights: Ptr,
    bags: _Bags,
    n: Tile,
    totals: Several,
) -> tuple[Several, Tile]:
    """Add the weighted row of each bag's id number `n`, if it has one. Also says which are bad."""
    position, live = bags.stretches.start + n, n < bags.stretches.length
    ids = check_ids(load(batch.indices, position, live), bags.table_rows, live)
    location = locate(buffers, bags.table, ids.row, ids.live)
    sums = ()
    for part in tl.static_range(len(totals)):
        columns = _columns_of(totals, part)
        mask = ids.live[:, None] & (columns < bags.table.dim)
        rows = read(buffers, buffers.weights, location, columns, mask)
        if sample_weights is not None:
            rows *= load(sample_weights, position, ids.live)[:, None]
        sums = sums + (totals[part] + rows,)  # type: ignore
    return sums, ids.bad.to(tl.int32)


@triton.jit
def _columns_of(totals: Several, PART: tl.constexpr) -> Tile:
    COLUMNS: tl.constexpr = totals[PART].shape[1]
    return PART * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@kernel
def _pool(
    buffers: BufferArgs,
    batch: BatchArgs,
    pooling: _Pooling,
    tiles: Several,
    grids: Several,
    MEAN: tl.constexpr,
) -> None:
    """A program sums a few bags of one segment, each in the order of its ids."""
    for i in tl.static_range(len(tiles)):
        if (tl.program_id(0) >= grids[i].first) & (tl.program_id(0) < grids[i].stop):
            _pool_bags(buffers, batch, pooling, grids[i], tiles[i], MEAN)


@triton.jit
def _pool_bags(
    buffers: BufferArgs,
    batch: BatchArgs,
    pooling: _Pooling,
    grid: _PoolGrid,
    tile: Tiles,
    MEAN: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = tile.bags
    UNROLL: tl.constexpr = tile.unroll
    program = tl.program_id(0) - grid.first
    segment = grid.first_segment + program // grid.programs_per_segment
    bag = program % grid.programs_per_segment * BLOCK + tl.arange(0, BLOCK)
    live = bag < segment_field(batch, segment, BAGS).to(tl.int32)
    first_bag = segment_field(batch, segment, FIRST_BAG).to(tl.int32)
    stretches = check_bags(batch, first_bag + bag, live)
    table = segment_field(batch, segment, TABLE).to(tl.int32)
    bags = _Bags(stretches, table_info(buffers, table), table_field(buffers, table, ROWS))

    # Rows are cut into parts, so that each thread has several parts of one row. With one part of
    # several rows, working out their addresses would take most of its time.
    totals: Several = ()
    for _ in tl.static_range(tile.width // tile.columns):
        totals = totals + (tl.zeros((BLOCK, tile.columns), tl.float32),)
    bad_ids = tl.zeros((BLOCK,), tl.int32)
    longest = tl.max(stretches.length)
    unrolled = longest // UNROLL * UNROLL
    sample_weights = pooling.sample_weights
    for done in range(0, unrolled, UNROLL):
        for i in tl.static_range(UNROLL):
            totals, bad = _add_nth_rows(buffers, batch, sample_weights, bags, done + i, totals)
            bad_ids += bad
    for done in range(unrolled, longest):
        totals, bad = _add_nth_rows(buffers, batch, sample_weights, bags, done, totals)
        bad_ids += bad

    first = segment_field(batch, segment, OUTPUT_OFFSET)
    first = show_alignment(buffers, first + bag * segment_field(batch, segment, OUTPUT_STRIDE))
    for part in tl.static_range(len(totals)):
        total, columns = totals[part], _columns_of(totals, part)
        if MEAN:
            total /= tl.maximum(stretches.length, 1).to(tl.float32)[:, None]
        mask = live[:, None] & (columns < bags.table.dim)
        store(pooling.out, first[:, None] + columns, total, mask)
    if tl.max(bad_ids + stretches.bad) > 0:
        report(pooling.faults, table, tl.sum(bad_ids), BAD_IDS)
        report(pooling.faults, table, tl.sum(stretches.bad.to(tl.int32)), BAD_BAGS)


@kernel
def _gather(
    buffers: BufferArgs,
    batch: BatchArgs,
    out: Aligned,
    faults: Faults,
    dim: int,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Without pooling a program copies BLOCK rows, so that narrow rows share a warp."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = position < batch.id_count
    segment, live = segment_of_id(batch, position, inside)
    table = segment_field(batch, segment, TABLE).to(tl.int32)
    table_rows = table_field(buffers, table, ROWS)
    ids = check_ids(load(batch.indices, position, inside), table_rows, live)
    location = locate(buffers, table_info(buffers, table), ids.row, ids.live)
    stride = show_alignment(buffers, dim)
    columns = tl.arange(0, WIDTH)[None, :]
    rows = read(buffers, buffers.weights, location, columns, ids.live[:, None] & (columns < stride))
    first = position.to(tl.int64)[:, None] * stride
    store(out, first + columns, rows, inside[:, None] & (columns < stride))

    # Each lane also checks the bag that has its number.
    bad_bags = check_bags(batch, position, position < batch.bag_count).bad
    if tl.max((ids.bad | bad_bags).to(tl.int32)) > 0:
        report(faults, table, ids.bad.to(tl.int32), BAD_IDS)
        bags_table = segment_field(batch, segment_of_bag(batch, position), TABLE)
        report(faults, bags_table, bad_bags.to(tl.int32), BAD_BAGS)
