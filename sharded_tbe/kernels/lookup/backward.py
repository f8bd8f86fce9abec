"""The backward pass: sum each run's gradients, then update its row once or hand the sum out.

There are no float atomics and every sum has a fixed order, so results repeat bit for bit.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.buffers import BufferArgs, Buffers, Workspace
from sharded_tbe.kernels.launch import Aligned, Ptr, Several, Tile, cdiv, kernel
from sharded_tbe.kernels.layout import Layout
from sharded_tbe.kernels.lookup.runs import Prepared
from sharded_tbe.kernels.lookup.update import (
    Update,
    UpdateArgs,
    load_rows,
    update_rows,
    update_torch,
)
from sharded_tbe.kernels.lookup.work import (
    FIRST_CHUNK,
    HIGH,
    LONG_RUNS,
    LOW,
    PIECES,
    SHORT_RUNS,
    WHOLE_RUN,
    Item,
    WorkLists,
    counter,
    load_item,
    load_long_run,
)
from sharded_tbe.kernels.rows import table_info
from sharded_tbe.kernels.tiles import (
    CHUNK,
    FEW_REGISTERS,
    Tiles,
    ids_per_backward_program,
    shared_grid,
)

# The CPU updates this many elements at once, so that its temporaries stay in its cache.
_CPU_BLOCK = 1 << 19
_MOST_LONG_RUN_PROGRAMS = 2048


class Gradients(NamedTuple):
    """The gradient of each sorted id, as a stretch of the output's gradient times a factor."""

    of_output: Aligned
    offsets: Ptr  # `Prepared.grad_offsets`.
    factors: Ptr = None  # The per-sample weight times the mean's factor, in the order of the keys.


class RowSums(NamedTuple):
    """Where summed gradients go when they are not to be applied at once."""

    totals: Ptr  # Zeros, with a line for each distinct key.
    lines: Ptr  # The line of each sorted id.
    stride: int


def gradient_rows(layout: Layout, of_output: torch.Tensor, dim: int) -> torch.Tensor:
    """An overlapping view of the output's gradient, whose row i is the one at offset i."""
    count = (of_output.numel() - dim) // layout.vector + 1
    return of_output.as_strided((count, dim), (layout.vector, 1))


def backward_torch(
    buffers: Buffers,
    batch: Prepared,
    gradients: Gradients,
    target: Update | RowSums,
    workspace: Workspace,
) -> None:
    """Sum the gradients of each row of the tables that are not frozen, and give it to `target`."""
    layout, of_output = buffers.layout, gradients.of_output.float()
    one_dim = all(table.dim == layout.max_dim for table in layout.tables)
    for table, span in layout.split(batch.keys):
        if span.start == span.stop or table.first_key >= layout.trained_rows:
            continue
        keys, uses = batch.keys[span].unique_consecutive(return_counts=True)
        # An embedding bag does the sums, with the gradients as its table and a bag for each run.
        if one_dim:
            rows = of_output.view(-1, table.dim)
            picks = gradients.offsets[span].div(table.dim // layout.vector, rounding_mode="trunc")
        else:
            distinct, picks = gradients.offsets[span].unique(return_inverse=True)
            rows = gradient_rows(layout, of_output, table.dim).index_select(0, distinct)
        factors = None if gradients.factors is None else gradients.factors[span]
        edges = F.pad(uses.cumsum(0, dtype=picks.dtype), (1, 0))
        block = max(1, _CPU_BLOCK // table.dim)
        for low in range(0, len(keys), block):
            offsets = edges[low : low + block + 1]
            part = slice(int(offsets[0]), int(offsets[-1]))
            sums = F.embedding_bag(
                picks[part],
                rows,
                offsets - part.start,
                mode="sum",
                per_sample_weights=None if factors is None else factors[part],
                include_last_offset=True,
            )
            if isinstance(target, Update):
                ids = keys[low : low + block].long() - table.first_key
                update_torch(buffers, table, ids, sums, target)
            else:
                target.totals[target.lines[span][offsets[:-1]], : table.dim] = sums


class _Pass(NamedTuple):
    """What the two kernels of a group of buckets share. One of `update` and `sums` is None.

    Kernels ask this of `sums`, as Triton 3.6 cannot compare a structure that has a None inside.
    """

    keys: Ptr
    work: WorkLists
    first_bucket: int
    chunk_sums: Aligned  # Lines of the group's greatest width.
    update: UpdateArgs
    sums: RowSums


def backward_triton(
    buffers: Buffers,
    batch: Prepared,
    gradients: Gradients,
    target: Update | RowSums,
    workspace: Workspace,
) -> None:
    count, chunk = batch.keys.numel(), CHUNK.value
    update: Any = target.args(buffers.dtype) if isinstance(target, Update) else None
    sums: Any = target if update is None else None
    # Elementwise state does not fit in few registers.
    registers = None if buffers.has_elementwise_state else FEW_REGISTERS
    for group in buffers.groups:
        if group.frozen:
            break
        chunk_sums = workspace.floats(2 * (count // chunk + 1) * group.tiles[-1].width)
        shared = _Pass(batch.keys, batch.work, group.buckets.start, chunk_sums, update, sums)
        ids_per_program = ids_per_backward_program(count, group.tiles[0].width)
        _sum_runs(
            cdiv(count, ids_per_program),
            buffers.args,
            shared,
            gradients,
            group.args,
            ids_per_program,
            warps=group.warps,
            registers=registers,
            checked=buffers.checked,
        )
        _sum_chunks(
            shared_grid(count // (chunk + 1), each=1, most=_MOST_LONG_RUN_PROGRAMS),
            buffers.args,
            shared,
            group.args,
            warps=max(4, group.warps),
            checked=buffers.checked,
        )


@triton.jit
def load_gradients(
    buffers: BufferArgs, gradients: Gradients, position: Tile, live: Tile, dim: Tile, columns: Tile
) -> Tile:
    """The gradients of the sorted ids at these positions, as a `[ids, width]` tile in fp32."""
    offset = load(gradients.offsets, position, live)
    return _gradients_at(buffers, gradients, offset, position, live, dim, columns)


@triton.jit
def _gradients_at(
    buffers: BufferArgs,
    gradients: Gradients,
    offset: Tile,
    position: Tile,
    live: Tile,
    dim: Tile,
    columns: Tile,
) -> Tile:
    """The same from their `offset`s, which a loop reads a round ahead so as not to wait twice."""
    first = offset.to(tl.int64) * buffers.vector
    mask = live[:, None] & (columns < dim[:, None])
    rows = load(gradients.of_output, first[:, None] + columns, mask).to(tl.float32)
    if gradients.factors is not None:
        rows *= load(gradients.factors, position, live)[:, None]
    return rows


@triton.jit
def _hand_out(
    sums: RowSums, start: Tile, live: Tile, dim: Tile, columns: Tile, total: Tile
) -> None:
    first = load(sums.lines, start, live).to(tl.int64) * sums.stride
    store(sums.totals, first[:, None] + columns, total, live[:, None] & (columns < dim[:, None]))


@triton.jit
def _chunk_sum_offset(start: Tile, is_first: Tile, STRIDE: tl.constexpr) -> Tile:
    """Where the sum of the chunk that begins at `start` goes.

    Within any CHUNK sorted ids, at most one first chunk of a long run begins, and at most one later
    chunk. So each such stretch has room for two sums.
    """
    return (start // CHUNK * 2 + is_first.to(tl.int32)).to(tl.int64) * STRIDE


@triton.jit
def _own_share(total: Tile, program: Tile, programs: Tile) -> tuple[Tile, Tile]:
    """A program's stretch of a list. Lists are roughly in key order, so gradients stay in L2."""
    each = total // programs
    spare = (total - each * programs).to(tl.int64)
    low = each * program + (spare * program // programs).to(tl.int32)
    high = each * (program + 1) + (spare * (program + 1) // programs).to(tl.int32)
    return low, high


@kernel
def _sum_runs(
    buffers: BufferArgs,
    shared: _Pass,
    gradients: Gradients,
    tiles: Several,
    ids_per_program: int,
) -> None:
    """A program stands for a stretch of the sorted ids, and helps each bucket that reaches it."""
    for i in tl.static_range(len(tiles)):
        bucket = shared.first_bucket + i
        first = counter(shared.work, bucket, LOW) // ids_per_program
        stop = tl.cdiv(counter(shared.work, bucket, HIGH), ids_per_program)
        if (tl.program_id(0) >= first) & (tl.program_id(0) < stop):
            share = _Share(bucket, tl.program_id(0) - first, stop - first)
            _sum_share(buffers, shared, gradients, share, tiles[i], tiles[len(tiles) - 1].width)


class _Share(NamedTuple):
    """One program's place among those of a bucket."""

    bucket: Tile
    program: Tile
    programs: Tile


@triton.jit
def _sum_share(
    buffers: BufferArgs,
    shared: _Pass,
    gradients: Gradients,
    share: _Share,
    tile: Tiles,
    STRIDE: tl.constexpr,
) -> None:
    """Sum and apply some of a bucket's pieces, and some of its short runs.

    Pieces wait on L2 and short runs on device memory. Each program takes a share of both, so that
    the two waits overlap.
    """
    RUNS: tl.constexpr = tile.short_runs
    columns = tl.arange(0, tile.width)[None, :]

    pieces = counter(shared.work, share.bucket, PIECES)
    done, stop = _own_share(pieces, share.program, share.programs)
    last = counter(shared.work, share.bucket, HIGH) - 1
    while done < stop:
        piece = load_item(shared.work, last - done, True)
        _sum_piece(buffers, shared, gradients, piece, columns, tile.uses, STRIDE)
        done += 1

    short_runs = counter(shared.work, share.bucket, SHORT_RUNS)
    first = counter(shared.work, share.bucket, LOW)
    done, stop = _own_share(tl.cdiv(short_runs, RUNS), share.program, share.programs)
    while done < stop:
        position = first + done * RUNS + tl.arange(0, RUNS)
        live = position < first + short_runs
        runs = load_item(shared.work, position, live)
        _sum_short_runs(buffers, shared, gradients, runs, live, columns)
        done += 1


@triton.jit
def _sum_piece(
    buffers: BufferArgs,
    shared: _Pass,
    gradients: Gradients,
    piece: Item,
    columns: Tile,
    USES: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """Sum one piece. A whole run is then applied, and a chunk is left for `_sum_chunks`."""
    as_block = tl.zeros((1,), tl.int32)  # Adding this makes a block of one row from a scalar.
    table, start = as_block + piece.table, as_block + piece.start
    key = load(shared.keys, start)
    whole = as_block + piece.kind == WHOLE_RUN
    dim = table_info(buffers, table).dim
    if shared.sums is None:
        loaded = load_rows(buffers, table, key, whole, columns)
    total = tl.zeros(columns.shape, tl.float32)
    lane = tl.arange(0, USES)
    offset = load(gradients.offsets, piece.start + lane, lane < piece.uses)
    for done in range(0, piece.uses, USES):
        use = done + lane
        position = piece.start + use
        some = _gradients_at(buffers, gradients, offset, position, use < piece.uses, dim, columns)
        offset = load(gradients.offsets, position + USES, use + USES < piece.uses)
        total += tl.sum(some, 0)[None, :]
    if piece.kind != WHOLE_RUN:
        line = _chunk_sum_offset(piece.start, piece.kind == FIRST_CHUNK, STRIDE)
        store(shared.chunk_sums, line + columns, total)
    elif shared.sums is None:
        update_rows(buffers, shared.update, loaded, columns, total)
    else:
        _hand_out(shared.sums, start, whole, dim, columns, total)


@triton.jit
def _sum_short_runs(
    buffers: BufferArgs, shared: _Pass, gradients: Gradients, runs: Item, live: Tile, columns: Tile
) -> None:
    key = load(shared.keys, runs.start, live)
    dim = table_info(buffers, runs.table).dim
    if shared.sums is None:
        loaded = load_rows(buffers, runs.table, key, live, columns)
    total = load_gradients(buffers, gradients, runs.start, live, dim, columns)
    offset = load(gradients.offsets, runs.start + 1, runs.uses > 1)
    for use in range(1, tl.max(runs.uses)):
        position = runs.start + use
        total += _gradients_at(buffers, gradients, offset, position, use < runs.uses, dim, columns)
        offset = load(gradients.offsets, position + 1, use + 1 < runs.uses)
    if shared.sums is None:
        update_rows(buffers, shared.update, loaded, columns, total)
    else:
        _hand_out(shared.sums, runs.start, live, dim, columns, total)


@kernel
def _sum_chunks(buffers: BufferArgs, shared: _Pass, tiles: Several) -> None:
    """A program takes one long run at a time, adds up its chunks' sums, and applies the total."""
    for i in tl.static_range(len(tiles)):
        bucket = shared.first_bucket + i
        _sum_long_runs(buffers, shared, bucket, tiles[i], tiles[len(tiles) - 1].width)


@triton.jit
def _sum_long_runs(
    buffers: BufferArgs, shared: _Pass, bucket: Tile, tile: Tiles, STRIDE: tl.constexpr
) -> None:
    CHUNKS: tl.constexpr = tile.chunks
    columns = tl.arange(0, tile.width)[None, :]
    as_block = tl.zeros((1,), tl.int32)
    live = as_block == 0
    first = counter(shared.work, bucket, LOW) // CHUNK
    stop = first + counter(shared.work, bucket, LONG_RUNS)
    run = first + tl.program_id(0)
    while run < stop:
        start, own_table, uses = load_long_run(shared.work, run)
        chunks = tl.cdiv(uses, CHUNK)
        key = load(shared.keys, as_block + start)
        table = as_block + own_table
        if shared.sums is None:
            loaded = load_rows(buffers, table, key, live, columns)
        sums = tl.zeros((CHUNKS, tile.width), tl.float32)
        for done in range(0, chunks, CHUNKS):
            chunk = done + tl.arange(0, CHUNKS)
            offset = _chunk_sum_offset(start + chunk * CHUNK, chunk == 0, STRIDE)
            sums += load(shared.chunk_sums, offset[:, None] + columns, (chunk < chunks)[:, None])
        total = tl.sum(sums, 0)[None, :]
        if shared.sums is None:
            update_rows(buffers, shared.update, loaded, columns, total)
        else:
            dim = table_info(buffers, table).dim
            _hand_out(shared.sums, as_block + start, live, dim, columns, total)
        run += tl.num_programs(0)
