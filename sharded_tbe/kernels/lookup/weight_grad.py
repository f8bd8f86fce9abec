"""The gradient of per-sample weights: the dot product of each id's row and its bag's gradient."""

from __future__ import annotations

import torch
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.buffers import BufferArgs, Buffers
from sharded_tbe.kernels.launch import Ptr, kernel
from sharded_tbe.kernels.layout import FIRST_KEY
from sharded_tbe.kernels.lookup.backward import Gradients, gradient_rows, load_gradients
from sharded_tbe.kernels.lookup.runs import Prepared
from sharded_tbe.kernels.lookup.work import HIGH, LOW, counter
from sharded_tbe.kernels.rows import Located, locate, read, table_field, table_info, table_of
from sharded_tbe.kernels.tiles import shared_grid, tiles

_MOST_PROGRAMS = 16384


def weight_grad_torch(
    buffers: Buffers, batch: Prepared, of_output: torch.Tensor, out: torch.Tensor
) -> None:
    """Set the elements of `out`, in the batch's order, whose ids stand for a row."""
    for table, span in buffers.layout.split(batch.keys):
        if span.start < span.stop:
            rows = Located(buffers, table, batch.keys[span] - table.first_key)
            gradients = gradient_rows(buffers.layout, of_output, table.dim)
            products = rows.read(buffers.weights).float() * gradients[batch.grad_offsets[span]]
            out[batch.order[span]] = products.sum(1)


def weight_grad_triton(
    buffers: Buffers, batch: Prepared, of_output: torch.Tensor, out: torch.Tensor
) -> None:
    for number, bucket in enumerate(buffers.layout.buckets):
        block = tiles(bucket.width).gathered
        _weight_grad(
            shared_grid(batch.keys.numel(), block, _MOST_PROGRAMS),
            buffers.args,
            batch,
            Gradients(of_output, batch.grad_offsets),
            out,
            number,
            checked=buffers.checked,
            BLOCK=block,
            WIDTH=bucket.width,
        )


@kernel
def _weight_grad(
    buffers: BufferArgs,
    batch: Prepared,
    gradients: Gradients,
    out: Ptr,
    bucket: int,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The programs take turns at blocks of the bucket's sorted ids."""
    columns = tl.arange(0, WIDTH)[None, :]
    first = counter(batch.work, bucket, LOW) + tl.program_id(0) * BLOCK
    stop = counter(batch.work, bucket, HIGH)
    while first < stop:
        position = first + tl.arange(0, BLOCK)
        live = position < stop
        key = load(batch.keys, position, live)
        table = table_of(buffers, key)
        info = table_info(buffers, table)
        location = locate(buffers, info, key - table_field(buffers, table, FIRST_KEY), live)
        mask = live[:, None] & (columns < info.dim[:, None])
        rows = read(buffers, buffers.weights, location, columns, mask)
        of_rows = load_gradients(buffers, gradients, position, live, info.dim, columns)
        store(out, load(batch.order, position, live), tl.sum(rows * of_rows, 1), live)
        first += tl.num_programs(0) * BLOCK
