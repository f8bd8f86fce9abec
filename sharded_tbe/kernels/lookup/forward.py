"""The forward pass. It checks ids as it reads them, and needs no prepared batch."""

from __future__ import annotations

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
    Ids,
    segment_field,
    segment_of_bag,
    segment_of_id,
)
from sharded_tbe.kernels.buffers import BufferArgs, Buffers
from sharded_tbe.kernels.launch import Aligned, Ptr, Tile, cdiv, kernel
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
from sharded_tbe.kernels.tiles import tiles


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
    for bucket, segments in zip(layout.buckets, ids.segments.by_bucket, strict=True):
        tile = tiles(bucket.width)
        # Triton 3.6 cannot lay out a checked tile of several bags. The sums are the same.
        block = 1 if buffers.checked else tile.bags
        programs_per_segment = cdiv(segments.most_bags, block)
        _pool(
            programs_per_segment * segments.length,
            buffers.args,
            batch,
            sample_weights,
            out,
            faults,
            _PoolGrid(segments.first, programs_per_segment),
            warps=tile.warps,
            checked=buffers.checked,
            BLOCK=block,
            WIDTH=bucket.width,
            UNROLL=tile.unroll,
            MEAN=layout.pooling == "mean",
        )


class _PoolGrid(NamedTuple):
    """How the programs of `_pool` map onto segments."""

    first_segment: int
    programs_per_segment: int


class _Bags(NamedTuple):
    """The bags of one program, and the table that they read."""

    stretches: CheckedBags
    table: TableInfo
    table_rows: Tile


@triton.jit
def _nth_rows(
    buffers: BufferArgs, batch: BatchArgs, sample_weights: Ptr, bags: _Bags, n: Tile, columns: Tile
) -> tuple[Tile, Tile]:
    """The weighted row of each bag's id number `n` (zeros past its end), and which ids are bad."""
    position, live = bags.stretches.start + n, n < bags.stretches.length
    ids = check_ids(load(batch.indices, position, live), bags.table_rows, live)
    location = locate(buffers, bags.table, ids.row, ids.live)
    mask = ids.live[:, None] & (columns < bags.table.dim)
    rows = read(buffers, buffers.weights, location, columns, mask)
    if sample_weights is not None:
        rows *= load(sample_weights, position, ids.live)[:, None]
    return rows, ids.bad.to(tl.int32)


@kernel
def _pool(
    buffers: BufferArgs,
    batch: BatchArgs,
    sample_weights: Ptr,
    out: Aligned,
    faults: Faults,
    grid: _PoolGrid,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    """A program sums BLOCK bags of one segment, each in the order of its ids."""
    segment = grid.first_segment + tl.program_id(0) // grid.programs_per_segment
    bag = tl.program_id(0) % grid.programs_per_segment * BLOCK + tl.arange(0, BLOCK)
    live = bag < segment_field(batch, segment, BAGS).to(tl.int32)
    first_bag = segment_field(batch, segment, FIRST_BAG).to(tl.int32)
    stretches = check_bags(batch, first_bag + bag, live)
    table = segment_field(batch, segment, TABLE).to(tl.int32)
    bags = _Bags(stretches, table_info(buffers, table), table_field(buffers, table, ROWS))

    columns = tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((BLOCK, WIDTH), tl.float32)
    bad_ids = tl.zeros((BLOCK,), tl.int32)
    longest = tl.max(stretches.length)
    unrolled = longest // UNROLL * UNROLL
    for done in range(0, unrolled, UNROLL):
        for i in tl.static_range(UNROLL):
            rows, bad = _nth_rows(buffers, batch, sample_weights, bags, done + i, columns)
            total += rows
            bad_ids += bad
    for done in range(unrolled, longest):
        rows, bad = _nth_rows(buffers, batch, sample_weights, bags, done, columns)
        total += rows
        bad_ids += bad
    if MEAN:
        total /= tl.maximum(stretches.length, 1).to(tl.float32)[:, None]

    first = segment_field(batch, segment, OUTPUT_OFFSET)
    first = show_alignment(buffers, first + bag * segment_field(batch, segment, OUTPUT_STRIDE))
    store(out, first[:, None] + columns, total, live[:, None] & (columns < bags.table.dim))
    if tl.max(bad_ids + stretches.bad) > 0:
        report(faults, table, tl.sum(bad_ids), BAD_IDS)
        report(faults, table, tl.sum(stretches.bad.to(tl.int32)), BAD_BAGS)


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
