"""The first step in preparing a batch: turn each id into a key, and find its gradient."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.batch import (
    FIRST_BAG,
    OUTPUT_OFFSET,
    OUTPUT_STRIDE,
    TABLE,
    BatchArgs,
    Ids,
    bags_of_block,
    is_in_a_bag,
    segment_field,
    segment_of_id,
)
from sharded_tbe.kernels.buffers import BufferArgs, Buffers
from sharded_tbe.kernels.launch import Ptr, cdiv, kernel
from sharded_tbe.kernels.layout import FIRST_KEY, ROWS, Layout
from sharded_tbe.kernels.lookup.bounds import check_bags, check_ids, checked_segments
from sharded_tbe.kernels.rows import table_field
from sharded_tbe.kernels.tiles import IDS_BLOCK


class Linearized(NamedTuple):
    """What each id of a batch stands for, in the batch's order.

    The tensors may be longer than the batch, whose keys are then padded with `no_key`.
    """

    keys: Ptr
    # Where the id's gradient starts in the output's gradient, in units of `Layout.vector`.
    grad_offsets: Ptr
    mean_factors: Ptr = None  # Under mean pooling, one over the length of the id's bag.


def offset_dtype(layout: Layout, ids: Ids) -> torch.dtype:
    """The type that holds each of a batch's `grad_offsets`."""
    is_wide = math.prod(ids.output_shape(layout)) // layout.vector >= 2**31
    return torch.int64 if is_wide else torch.int32


def allocate_linearized(buffers: Buffers, size: int, offsets: torch.dtype) -> Linearized:
    """Room for `size` ids. `offsets` is their `offset_dtype`."""
    layout = buffers.layout
    keys = torch.empty(size, dtype=layout.key_dtype, device=buffers.device)
    mean_factors = keys.new_empty(size, dtype=torch.float32) if layout.pooling == "mean" else None
    return Linearized(keys, keys.new_empty(size, dtype=offsets), mean_factors)


def linearize_torch(buffers: Buffers, ids: Ids, out: Linearized) -> None:
    layout, keys = buffers.layout, out.keys
    keys.fill_(layout.no_key)
    out.grad_offsets.zero_()
    if out.mean_factors is not None:
        out.mean_factors.zero_()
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


def linearize_triton(buffers: Buffers, ids: Ids, out: Linearized) -> None:
    layout, key_count = buffers.layout, out.keys.numel()
    _linearize(
        cdiv(key_count, IDS_BLOCK),
        buffers.args,
        ids.args(),
        out,
        key_count,
        layout.max_dim if layout.pooling == "none" else None,
        checked=buffers.checked,
        BLOCK=IDS_BLOCK,
    )


@kernel
def _linearize(
    buffers: BufferArgs,
    batch: BatchArgs,
    out: Linearized,
    key_count: int,
    unpooled_dim: int | None,
    BLOCK: tl.constexpr,
) -> None:
    """A lane takes one id. `unpooled_dim` is None if the lookup pools."""
    first = tl.program_id(0) * BLOCK
    position = first + tl.arange(0, BLOCK)
    inside = position < batch.id_count
    given = load(batch.indices, position, inside)
    if unpooled_dim is None:
        bag, segment = bags_of_block(batch, first, BLOCK)
        live = inside & is_in_a_bag(batch, position)
        in_segment = bag - segment_field(batch, segment, FIRST_BAG)
        offset = segment_field(batch, segment, OUTPUT_OFFSET)
        offset += in_segment * segment_field(batch, segment, OUTPUT_STRIDE)
        if out.mean_factors is not None:
            length = check_bags(batch, bag, live).length
            store(out.mean_factors, position, 1 / tl.maximum(length, 1).to(tl.float32), inside)
    else:
        segment, live = segment_of_id(batch, position, inside)
        offset = position.to(tl.int64) * unpooled_dim
    store(out.grad_offsets, position, offset // buffers.vector, inside)

    table = segment_field(batch, segment, TABLE)
    ids = check_ids(given, table_field(buffers, table, ROWS), live)
    key = tl.where(ids.live, table_field(buffers, table, FIRST_KEY) + ids.row, buffers.no_key)
    store(out.keys, position, key, position < key_count)
