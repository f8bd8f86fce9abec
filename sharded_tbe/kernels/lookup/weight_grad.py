"""The gradient of per-sample weights: each id's row times its bag's gradient."""

from __future__ import annotations

import torch
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.launch import Aligned, Kernel, Ptr
from sharded_tbe.kernels.layout import KEY, PLACE
from sharded_tbe.kernels.lookup.backward import gradient_rows, gradients_at
from sharded_tbe.kernels.lookup.prepare import COUNTERS, HIGH, LOW, Prepared
from sharded_tbe.kernels.rows import Located, Store, describe, locate, read, table_of
from sharded_tbe.kernels.tiles import shared_grid, tiles


def scale_grad_torch(out: torch.Tensor, rows: Store, batch: Prepared, grad: torch.Tensor) -> None:
    for place, span in rows.layout.split(batch.keys):
        if span.start < span.stop:
            weights = Located(rows, place, batch.keys[span] - place.key).read(rows.weights)
            gradients = gradient_rows(rows.layout, grad, place.dim)[batch.sources[span]]
            out[batch.order[span]] = (weights * gradients).sum(1)


def scale_grad_triton(out: torch.Tensor, rows: Store, batch: Prepared, grad: torch.Tensor) -> None:
    for number, bucket in enumerate(rows.layout.buckets):
        block = tiles(bucket.width).gathered
        _scale_grad(
            shared_grid(batch.keys.numel(), block, 16384), out, rows.bound, grad, batch.keys,
            batch.sources, batch.order, batch.work[0], number, checked=rows.checked,
            WIDTH=bucket.width, VECTOR=rows.layout.vector, BLOCK=block,
        )  # fmt: skip


@Kernel
def _scale_grad(
    out: Ptr, rows: Aligned, grad: Aligned, keys: Ptr, sources: Ptr, order: Ptr, counters: Ptr,
    bucket: int, WIDTH: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, WIDTH)[None, :]
    first = load(counters, bucket * COUNTERS + LOW) + tl.program_id(0) * BLOCK
    stop = load(counters, bucket * COUNTERS + HIGH)
    while first < stop:
        at = first + tl.arange(0, BLOCK)
        live = at < stop
        key = load(keys, at, live)
        table = table_of(rows, key)
        place = describe(rows, table, VECTOR)
        where = locate(rows, place, key - load(rows.places, table * PLACE + KEY), live, VECTOR)
        mask = live[:, None] & (columns < place[0][:, None])
        weights = read(rows.weights, where, columns, mask, VECTOR)
        gradients = gradients_at(grad, sources, None, at, live, place[0], columns, VECTOR)
        store(out, load(order, at, live), tl.sum(weights.to(tl.float32) * gradients, 1), live)
        first += tl.num_programs(0) * BLOCK
