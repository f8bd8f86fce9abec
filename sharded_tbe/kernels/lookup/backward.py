"""The backward pass: sum each run's gradients, then update its row once or hand the sum out.

There are no float atomics and every sum has a fixed order, so results repeat bit for bit.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.launch import Aligned, Kernel, Ptr, Tile
from sharded_tbe.kernels.layout import Layout
from sharded_tbe.kernels.lookup.prepare import (
    COUNTERS,
    FIRST_CHUNK,
    HIGH,
    LONGS,
    LOW,
    PIECES,
    SHORTS,
    WHOLE,
    Prepared,
)
from sharded_tbe.kernels.lookup.rounding import FORMATS
from sharded_tbe.kernels.lookup.update import Step, begin, finish, for_triton, update_torch
from sharded_tbe.kernels.rows import Store, describe, table_of
from sharded_tbe.kernels.tiles import CHUNK, backward_grid, shared_grid, tiles

_CPU_BLOCK = 1 << 19  # elements updated at once, so that temporaries stay in the CPU's cache


class Sums(NamedTuple):
    """Where summed gradients go when no optimizer is fused."""

    totals: torch.Tensor  # [distinct keys, max_dim] of zeros
    ranks: torch.Tensor  # each sorted id's line in `totals`
    stride: int


def gradient_rows(layout: Layout, grad: torch.Tensor, dim: int) -> torch.Tensor:
    """An overlapping view of `grad` whose row s is the gradient at source s."""
    count = (grad.numel() - dim) // layout.vector + 1
    return grad.as_strided((count, dim), (layout.vector, 1))


def backward_torch(
    rows: Store, batch: Prepared, grad: torch.Tensor, scales: torch.Tensor | None, to: Step | Sums
) -> None:
    layout, grad = rows.layout, grad.float()
    even = all(place.dim == layout.max_dim for place in layout.places)
    for place, span in layout.split(batch.keys):
        if span.start == span.stop or place.key >= layout.trained_rows:
            continue
        keys, uses = batch.keys[span].unique_consecutive(return_counts=True)
        if even:
            table = grad.view(-1, place.dim)
            picks = batch.sources[span].div(place.dim // layout.vector, rounding_mode="trunc")
        else:
            sources, picks = batch.sources[span].unique(return_inverse=True)
            table = gradient_rows(layout, grad, place.dim).index_select(0, sources)
        edges = F.pad(uses.cumsum(0, dtype=picks.dtype), (1, 0))
        block = max(1, _CPU_BLOCK // place.dim)
        for low in range(0, len(keys), block):
            offsets = edges[low : low + block + 1]
            part = slice(int(offsets[0]), int(offsets[-1]))
            sums = F.embedding_bag(
                picks[part], table, offsets - part.start, mode="sum", include_last_offset=True,
                per_sample_weights=None if scales is None else scales[span][part],
            )  # fmt: skip
            if isinstance(to, Step):
                update_torch(rows, place, keys[low : low + block], sums, to)
            else:
                to.totals[to.ranks[span][offsets[:-1]], : place.dim] = sums


def backward_triton(
    rows: Store, batch: Prepared, grad: torch.Tensor, scales: torch.Tensor | None, to: Step | Sums
) -> None:
    layout, count = rows.layout, batch.keys.numel()
    counters, items, longs = batch.work
    if isinstance(to, Step):
        target = (None, to.numbers, to.summary, to.serial % 2**31)
        update = for_triton(to.update)
        bits, lowest = FORMATS[rows.weights[0].dtype] if to.stochastic else (0, 0)
    else:
        target, update, bits, lowest = (to, None, None, 0), None, 0, 0  # type: ignore[assignment]
    for number, bucket in enumerate(layout.buckets):
        if bucket.frozen:
            break
        tile = tiles(bucket.width)
        partials = rows.scratch(2 * (count // CHUNK + 1) * bucket.width)
        shared = (rows.bound, partials, batch.keys, counters, number, *target)
        constants = {
            "WIDTH": bucket.width, "VECTOR": layout.vector, "CHUNK": CHUNK, "UPDATE": update,
            "PER_ROW": rows.per_row_bits, "BITS": bits, "LOWEST": lowest,
        }  # fmt: skip
        _sum_runs(
            backward_grid(count, bucket.share), *shared, items, grad, batch.sources, scales,
            warps=tile.warps, checked=rows.checked, **constants, RUNS=tile.runs, USES=tile.uses,
        )  # fmt: skip
        _sum_chunks(
            shared_grid(count // (CHUNK + 1), 1, 1024), *shared, longs,
            warps=max(4, tile.warps), checked=rows.checked, **constants, USES=tile.partials,
        )  # fmt: skip


@triton.jit
def gradients_at(
    grad: Aligned, sources: Ptr, scales: Ptr, at: Tile, live: Tile, dim: Tile, columns: Tile,
    VECTOR: tl.constexpr,
) -> Tile:  # fmt: skip
    first = load(sources, at, live).to(tl.int64) * VECTOR
    values = load(grad, first[:, None] + columns, live[:, None] & (columns < dim[:, None]))
    values = values.to(tl.float32)
    if scales is not None:
        values *= load(scales, at, live)[:, None]
    return values


@triton.jit
def _hand_out(sums: Ptr, start: Tile, live: Tile, dim: Tile, columns: Tile, total: Tile) -> None:
    first = load(sums.ranks, start, live).to(tl.int64) * sums.stride
    store(sums.totals, first[:, None] + columns, total, live[:, None] & (columns < dim[:, None]))


@triton.jit
def _partial(start: Tile, first: Tile, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> Tile:
    """Where a chunk's sum goes. CHUNK ids hold the start of one first and one later chunk."""
    return (start // CHUNK * 2 + first.to(tl.int32)).to(tl.int64) * WIDTH


@triton.jit
def _share(total: Tile) -> Tile:
    """This program's stretch of a list. Lists are roughly in key order, so gradients stay in L2."""
    each = total // tl.num_programs(0)
    spare = (total - each * tl.num_programs(0)).to(tl.int64)
    program = tl.program_id(0)
    low = each * program + (spare * program // tl.num_programs(0)).to(tl.int32)
    return low, each * (program + 1) + (spare * (program + 1) // tl.num_programs(0)).to(tl.int32)


@Kernel
def _sum_runs(
    rows: Aligned, partials: Aligned, keys: Ptr, counters: Ptr, bucket: int, sums: Ptr,
    numbers: Ptr, summary: Ptr, step: int, items: Ptr, grad: Aligned, sources: Ptr, scales: Ptr,
    WIDTH: tl.constexpr, VECTOR: tl.constexpr, CHUNK: tl.constexpr, UPDATE: tl.constexpr,
    PER_ROW: tl.constexpr, BITS: tl.constexpr, LOWEST: tl.constexpr, RUNS: tl.constexpr,
    USES: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes a share of the pieces, which wait on L2, and of the short runs, which
    wait on device memory, so that the two overlap."""
    line = bucket * COUNTERS
    columns = tl.arange(0, WIDTH)[None, :]
    one = tl.zeros((1,), tl.int32)

    done, stop = _share(load(counters, line + PIECES))
    last = load(counters, line + HIGH) - 1
    while done < stop:
        start = load(items, (last - done) * 2)
        code = load(items, (last - done) * 2 + 1)
        table, kind, uses = one + (code >> 10), code >> 8 & 3, code & 255
        key = load(keys, one + start)
        whole = one + kind == WHOLE
        dim = describe(rows, table, VECTOR)[0]
        if sums is None:
            begun = begin(rows, table, key, whole, columns, VECTOR, PER_ROW)
        total = tl.zeros((1, WIDTH), tl.float32)
        for used in range(0, uses, USES):
            use = used + tl.arange(0, USES)
            some = gradients_at(
                grad, sources, scales, start + use, use < uses, dim, columns, VECTOR
            )
            total += tl.sum(some, 0)[None, :]
        if kind != WHOLE:
            store(partials, _partial(start, kind == FIRST_CHUNK, WIDTH, CHUNK) + columns, total)
        elif sums is None:
            finish(
                rows, begun, table, key, whole, columns, total, numbers, summary, step,
                UPDATE, VECTOR, PER_ROW, BITS, LOWEST,
            )  # fmt: skip
        else:
            _hand_out(sums, one + start, whole, dim, columns, total)
        done += 1

    shorts = load(counters, line + SHORTS)
    first = load(counters, line + LOW)
    done, stop = _share(tl.cdiv(shorts, RUNS))
    while done < stop:
        _short_runs(
            rows, keys, sums, numbers, summary, step, items, grad, sources, scales,
            first + done * RUNS + tl.arange(0, RUNS), first + shorts, columns,
            VECTOR, UPDATE, PER_ROW, BITS, LOWEST,
        )  # fmt: skip
        done += 1


@triton.jit
def _short_runs(
    rows: Aligned, keys: Ptr, sums: Ptr, numbers: Ptr, summary: Ptr, step: Tile, items: Ptr,
    grad: Aligned, sources: Ptr, scales: Ptr, item: Tile, stop: Tile, columns: Tile,
    VECTOR: tl.constexpr, UPDATE: tl.constexpr, PER_ROW: tl.constexpr, BITS: tl.constexpr,
    LOWEST: tl.constexpr,
) -> None:  # fmt: skip
    live = item < stop
    start = load(items, item * 2, live)
    code = load(items, item * 2 + 1, live)
    table, uses = code >> 10, code & 255
    key = load(keys, start, live)
    dim = describe(rows, table, VECTOR)[0]
    if sums is None:
        begun = begin(rows, table, key, live, columns, VECTOR, PER_ROW)
    total = gradients_at(grad, sources, scales, start, live, dim, columns, VECTOR)
    for use in range(1, tl.max(uses)):
        total += gradients_at(grad, sources, scales, start + use, use < uses, dim, columns, VECTOR)
    if sums is None:
        finish(
            rows, begun, table, key, live, columns, total, numbers, summary, step,
            UPDATE, VECTOR, PER_ROW, BITS, LOWEST,
        )  # fmt: skip
    else:
        _hand_out(sums, start, live, dim, columns, total)


@Kernel
def _sum_chunks(
    rows: Aligned, partials: Aligned, keys: Ptr, counters: Ptr, bucket: int, sums: Ptr,
    numbers: Ptr, summary: Ptr, step: int, longs: Ptr, WIDTH: tl.constexpr, VECTOR: tl.constexpr,
    CHUNK: tl.constexpr, UPDATE: tl.constexpr, PER_ROW: tl.constexpr, BITS: tl.constexpr,
    LOWEST: tl.constexpr, USES: tl.constexpr,
) -> None:  # fmt: skip
    """A program adds up the chunks of one long run at a time."""
    columns = tl.arange(0, WIDTH)[None, :]
    one = tl.zeros((1,), tl.int32)
    first = load(counters, bucket * COUNTERS + LOW) // CHUNK
    stop = first + load(counters, bucket * COUNTERS + LONGS)
    run = first + tl.program_id(0)
    while run < stop:
        start = load(longs, run * 2)
        chunks = tl.cdiv(load(longs, run * 2 + 1), CHUNK)
        key = load(keys, one + start)
        table = table_of(rows, key)
        some = tl.zeros((USES, WIDTH), tl.float32)
        for done in range(0, chunks, USES):
            chunk = done + tl.arange(0, USES)
            at = _partial(start + chunk * CHUNK, chunk == 0, WIDTH, CHUNK)
            some += load(partials, at[:, None] + columns, (chunk < chunks)[:, None])
        total = tl.sum(some, 0)[None, :]
        if sums is None:
            begun = begin(rows, table, key, one == 0, columns, VECTOR, PER_ROW)
            finish(
                rows, begun, table, key, one == 0, columns, total, numbers, summary, step,
                UPDATE, VECTOR, PER_ROW, BITS, LOWEST,
            )  # fmt: skip
        else:
            dim = describe(rows, table, VECTOR)[0]
            _hand_out(sums, one + start, one == 0, dim, columns, total)
        run += tl.num_programs(0)
