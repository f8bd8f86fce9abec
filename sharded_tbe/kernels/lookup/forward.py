"""The forward pass: it checks ids as it reads them, and needs no prepared batch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.launch import Aligned, Kernel, Ptr, Tile, cdiv
from sharded_tbe.kernels.layout import (
    BAGS,
    FIRST_BAG,
    OUT,
    OUT_STRIDE,
    PLACE,
    ROWS,
    SEGMENT,
    TABLE,
    Ids,
)
from sharded_tbe.kernels.lookup.bounds import Faults, check_bags, check_ids, report, stretches
from sharded_tbe.kernels.lookup.prepare import segment_of_bag, segment_of_id
from sharded_tbe.kernels.rows import Located, Store, describe, locate, read
from sharded_tbe.kernels.tiles import tiles


def forward_torch(
    out: torch.Tensor, rows: Store, ids: Ids, scales: torch.Tensor | None, faults: Faults | None
) -> None:
    pooling = rows.layout.pooling
    if pooling == "none":
        out.zero_()
    for place, span, picks, live, offsets, first, stride in stretches(rows.layout, ids, faults):
        lengths = offsets.diff()
        scale = None if scales is None else scales[span]
        if live is not None:
            picks, offsets = picks[live], F.pad(live.cumsum(0), (1, 0))[offsets]
            scale = None if scale is None else scale[live]
        table = rows.home(rows.weights, place)
        if place.entry >= 0 or table.dtype != torch.float32:
            distinct, picks = picks.unique(return_inverse=True)
            table = Located(rows, place, distinct).read(rows.weights)
        if pooling == "none":
            if live is None and out.dtype == table.dtype:
                torch.index_select(table, 0, picks, out=out[span])
            else:
                out[span][slice(None) if live is None else live] = table[picks].to(out.dtype)
            continue
        pooled = F.embedding_bag(
            picks, table, offsets, mode="sum", per_sample_weights=scale, include_last_offset=True
        )
        if pooling == "mean":
            pooled /= lengths.clamp(min=1)[:, None]
        out.as_strided(pooled.shape, (stride, 1), first).copy_(pooled)


def forward_triton(
    out: torch.Tensor, rows: Store, ids: Ids, scales: torch.Tensor | None, faults: Faults | None
) -> None:
    layout, segments, count = rows.layout, ids.segments, ids.indices.numel()
    batch = (rows.bound, ids.indices, ids.offsets, segments.array, faults, count, segments.bags)
    if layout.pooling == "none":
        width = layout.buckets[0].width
        block = tiles(width).gathered
        _gather(
            cdiv(max(count, segments.bags), block), out, *batch, len(segments.lines),
            layout.max_dim, checked=rows.checked, WIDTH=width, VECTOR=layout.vector, BLOCK=block,
        )  # fmt: skip
        return
    for bucket, (first, lines, most_bags) in zip(layout.buckets, segments.spans, strict=True):
        tile = tiles(bucket.width)
        # Triton 3.6 cannot lay out a checked tile of several bags. The sums are the same.
        block = 1 if rows.checked else tile.bags
        blocks = cdiv(most_bags, block)
        _pool(
            blocks * lines, out, *batch, scales, first, blocks, warps=tile.warps,
            checked=rows.checked, WIDTH=bucket.width, VECTOR=layout.vector, BLOCK=block,
            UNROLL=tile.unroll, MEAN=layout.pooling == "mean",
        )  # fmt: skip


@triton.jit
def _fetch(
    rows: Aligned, place: Tile, size: Tile, indices: Ptr, scales: Ptr, at: Tile, live: Tile,
    columns: Tile, VECTOR: tl.constexpr,
) -> Tile:  # fmt: skip
    row, live, bad = check_ids(load(indices, at, live), size, live)
    where = locate(rows, place, row, live, VECTOR)
    values = read(rows.weights, where, columns, live[:, None] & (columns < place[0]), VECTOR)
    values = values.to(tl.float32)
    if scales is not None:
        values *= load(scales, at, live)[:, None]
    return values, bad.to(tl.int32)


@Kernel
def _pool(
    out: Aligned, rows: Aligned, indices: Ptr, offsets: Ptr, segments: Ptr, faults: Ptr,
    ids: int, bags: int, scales: Ptr, first_line: int, blocks: int, WIDTH: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr, MEAN: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums BLOCK bags of one segment, each in the order of its ids."""
    line = (first_line + tl.program_id(0) // blocks) * SEGMENT
    bag = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    live = bag < load(segments, line + BAGS).to(tl.int32)
    first_bag = load(segments, line + FIRST_BAG).to(tl.int32)
    start, length, bad_bags = check_bags(offsets, first_bag + bag, live, ids, bags)
    table = load(segments, line + TABLE).to(tl.int32)
    place = describe(rows, table, VECTOR)
    size = load(rows.places, table * PLACE + ROWS)
    columns = tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((BLOCK, WIDTH), tl.float32)
    bad_ids = tl.zeros((BLOCK,), tl.int32)
    longest = tl.max(length)
    unrolled = longest // UNROLL * UNROLL
    for done in range(0, unrolled, UNROLL):
        for u in tl.static_range(UNROLL):
            at, more = start + done + u, done + u < length
            values, bad = _fetch(rows, place, size, indices, scales, at, more, columns, VECTOR)
            total += values
            bad_ids += bad
    for done in range(unrolled, longest):
        at, more = start + done, done < length
        values, bad = _fetch(rows, place, size, indices, scales, at, more, columns, VECTOR)
        total += values
        bad_ids += bad
    if MEAN:
        total /= tl.maximum(length, 1).to(tl.float32)[:, None]
    first = (load(segments, line + OUT) + bag * load(segments, line + OUT_STRIDE)) // VECTOR
    store(out, (first * VECTOR)[:, None] + columns, total, live[:, None] & (columns < place[0]))
    if tl.max(bad_ids + bad_bags) > 0:
        report(faults, table, tl.sum(bad_ids), 0)
        report(faults, table, tl.sum(bad_bags.to(tl.int32)), 1)


@Kernel
def _gather(
    out: Aligned, rows: Aligned, indices: Ptr, offsets: Ptr, segments: Ptr, faults: Ptr,
    ids: int, bags: int, lines: int, dim: int,
    WIDTH: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """No pooling: a program copies BLOCK rows, so narrow rows share a warp."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    line, live = segment_of_id(offsets, segments, lines, bags, at, at < ids)
    table = load(segments, line + TABLE).to(tl.int32)
    size = load(rows.places, table * PLACE + ROWS)
    row, live, bad_ids = check_ids(load(indices, at, at < ids), size, live)
    where = locate(rows, describe(rows, table, VECTOR), row, live, VECTOR)
    dim = dim // VECTOR * VECTOR
    columns = tl.arange(0, WIDTH)[None, :]
    values = read(rows.weights, where, columns, live[:, None] & (columns < dim), VECTOR)
    mask = (at < ids)[:, None] & (columns < dim)
    store(out, at.to(tl.int64)[:, None] * dim + columns, values.to(tl.float32), mask)
    bad_bags = check_bags(offsets, at, at < bags, ids, bags)[2]
    if tl.max((bad_ids | bad_bags).to(tl.int32)) > 0:
        report(faults, table, bad_ids.to(tl.int32), 0)
        owner = load(segments, segment_of_bag(segments, lines, at) + TABLE)
        report(faults, owner, bad_bags.to(tl.int32), 1)
