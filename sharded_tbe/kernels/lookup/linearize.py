"""The first step in preparing a batch: turn each id into a key, and find its gradient."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton.language as tl

from sharded_tbe.kernels.access import last_at_most, load, store
from sharded_tbe.kernels.batch import (
    BAGS,
    FIRST_BAG,
    OUTPUT_OFFSET,
    OUTPUT_STRIDE,
    TABLE,
    BatchArgs,
    Ids,
    segment_field,
    segment_of_id,
)
from sharded_tbe.kernels.buffers import BufferArgs, Buffers
from sharded_tbe.kernels.launch import Ptr, cdiv, kernel
from sharded_tbe.kernels.layout import FIRST_KEY, ROWS, Layout
from sharded_tbe.kernels.lookup.bounds import check_bags, check_ids, checked_segments
from sharded_tbe.kernels.lookup.work import COUNTERS
from sharded_tbe.kernels.rows import table_field
from sharded_tbe.kernels.tiles import IDS_BLOCK


class Linearized(NamedTuple):
    """What each id of a batch stands for, in the batch's order."""

    keys: Ptr  # This may be longer than the batch, and is then padded with `no_key`.
    # Where the id's gradient starts in the output's gradient, in units of `Layout.vector`.
    grad_offsets: Ptr
    mean_factors: Ptr = None  # Under mean pooling, one over the length of the id's bag.
    counters: Ptr = None  # Zeros for `WorkLists`. Writing them here saves a launch.


def _allocate(layout: Layout, ids: Ids, keys: torch.Tensor) -> Linearized:
    count = ids.indices.numel()
    wide = math.prod(ids.output_shape(layout)) // layout.vector >= 2**31
    return Linearized(
        keys,
        keys.new_empty(count, dtype=torch.int64 if wide else torch.int32),
        keys.new_empty(count, dtype=torch.float32) if layout.pooling == "mean" else None,
        keys.new_empty(len(layout.buckets) * COUNTERS.value, dtype=torch.int32),
    )


def linearize_torch(buffers: Buffers, ids: Ids, keys: torch.Tensor) -> Linearized:
    """Fill `keys`, which has room for at least the batch, and return them with the rest."""
    layout = buffers.layout
    out = _allocate(layout, ids, keys)
    keys.fill_(layout.no_key)
    for tensor in (out.grad_offsets, out.mean_factors, out.counters):
        if tensor is not None:
            tensor.zero_()
    for segment, table, span, rows, live, offsets in checked_segments(layout, ids):
        found = rows + table.first_key
        keys[span] = found if live is None else found.where(live, layout.no_key)
        lengths = offsets.diff()
        if layout.pooling == "none":
            positions = torch.arange(span.start, span.stop)
            out.grad_offsets[span] = positions * (table.dim // layout.vector)
        else:
            of_bags = segment.output_offset + segment.output_stride * torch.arange(segment.bags)
            out.grad_offsets[span] = (of_bags // layout.vector).repeat_interleave(lengths)
        if out.mean_factors is not None:
            out.mean_factors[span] = (1 / lengths.float()).repeat_interleave(lengths)
    return out


def linearize_triton(buffers: Buffers, ids: Ids, keys: torch.Tensor) -> Linearized:
    layout = buffers.layout
    out = _allocate(layout, ids, keys)
    key_count, counter_count = keys.numel(), out.counters.numel()
    _linearize(
        cdiv(max(key_count, counter_count), IDS_BLOCK),
        buffers.args,
        ids.args(),
        out,
        key_count,
        counter_count,
        ids.segments.most_bags,
        layout.max_dim if layout.pooling == "none" else None,
        checked=buffers.checked,
        BLOCK=IDS_BLOCK,
    )
    return out


@kernel
def _linearize(
    buffers: BufferArgs,
    batch: BatchArgs,
    out: Linearized,
    key_count: int,
    counter_count: int,
    most_bags: int,
    unpooled_dim: int | None,
    BLOCK: tl.constexpr,
) -> None:
    """A lane takes one id. `unpooled_dim` is None if the lookup pools."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = position < batch.id_count
    given = load(batch.indices, position, inside)
    segment, live = segment_of_id(batch, position, inside)
    table = segment_field(batch, segment, TABLE)
    ids = check_ids(given, table_field(buffers, table, ROWS), live)
    key = tl.where(ids.live, table_field(buffers, table, FIRST_KEY) + ids.row, buffers.no_key)
    store(out.keys, position, key, position < key_count)
    store(out.counters, position, 0, position < counter_count)

    if unpooled_dim is None:
        first_bag = segment_field(batch, segment, FIRST_BAG).to(tl.int32)
        bags = segment_field(batch, segment, BAGS).to(tl.int32)
        bag = last_at_most(batch.offsets, first_bag, bags, most_bags, position, STRIDE=1)
        offset = segment_field(batch, segment, OUTPUT_OFFSET)
        offset += bag * segment_field(batch, segment, OUTPUT_STRIDE)
        if out.mean_factors is not None:
            length = check_bags(batch, first_bag + bag, live).length
            store(out.mean_factors, position, 1 / tl.maximum(length, 1).to(tl.float32), inside)
    else:
        offset = position.to(tl.int64) * unpooled_dim
    store(out.grad_offsets, position, offset // buffers.vector, inside)
