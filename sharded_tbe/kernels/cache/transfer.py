"""Copies rows, with their elementwise state, between host memory and cache slots."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.launch import Aligned, Kernel, Long, Ptr, Tile
from sharded_tbe.kernels.layout import KEY, PLACE
from sharded_tbe.kernels.rows import Store, describe, table_of
from sharded_tbe.kernels.tiles import COPY_PROGRAMS, COPY_WARPS, shared_grid, tiles


class Transfer(NamedTuple):
    """For i < `length`: write slot `slots[i]` to row `out[i]`, then fill it from row `into[i]`.

    Keys may be `no_key`. Without `slots`, i is the slot, and only dirty rows are written.
    """

    out: torch.Tensor | None
    into: torch.Tensor | None
    slots: torch.Tensor | None = None
    length: torch.Tensor | None = None
    publish: bool = False  # point the index at the slots, which were pending


def transfer_torch(rows: Store, job: Transfer) -> None:
    if job.out is not None:
        _copy_torch(rows, job, job.out, to_host=True)
    if job.into is not None:
        _copy_torch(rows, job, job.into, to_host=False)


def _copy_torch(rows: Store, job: Transfer, keys: torch.Tensor, to_host: bool) -> None:
    assert rows.index is not None
    assert rows.dirty is not None
    wanted = keys != rows.layout.no_key
    if to_host and job.slots is None:
        wanted &= rows.dirty != 0
    keys, order = keys[wanted].sort()
    slots = (wanted.nonzero()[:, 0].int() if job.slots is None else job.slots[wanted])[order]
    states = [plane for name, plane in rows.states.items() if name not in rows.per_row]
    for place, span in rows.layout.split(keys):
        if span.start == span.stop:
            continue
        planes = [rows.weights, *(states if place.key < rows.layout.trained_rows else ())]
        block = (1 << 24) // place.dim
        for ids, at in zip(keys[span].split(block), slots[span].split(block), strict=True):
            ids = ids.long() - place.key
            for plane in planes:
                if to_host:
                    rows.home(plane, place)[ids] = rows.slots(plane, place)[at]
                else:
                    rows.slots(plane, place)[at] = rows.home(plane, place)[ids]
            if job.publish:
                rows.index[ids + place.entry] = at


def transfer_triton(rows: Store, job: Transfer) -> None:
    width = 1 << (rows.slot_dim - 1).bit_length()
    keys = job.into if job.out is None else job.out
    assert keys is not None
    # Unaligned rows, and those with state, need more registers for their addresses.
    crowded = (rows.layout.vector == 1) + (len(rows.states) > len(rows.per_row))
    block, size = tiles(width).copied >> crowded, keys.numel()
    # Late rows are rare and hold the model up, so many programs look for them.
    _transfer(
        shared_grid(size, block, 128 if job.publish else COPY_PROGRAMS), rows.bound, *job[:4],
        size, rows.layout.no_key, rows.layout.trained_rows, warps=COPY_WARPS,
        checked=rows.checked, WIDTH=width, VECTOR=rows.layout.vector, PER_ROW=rows.per_row_bits,
        PUBLISH=job.publish, BLOCK=block,
    )  # fmt: skip


@triton.jit
def _home(
    rows: Aligned, key: Tile, live: Tile, trained: Tile, columns: Tile, VECTOR: tl.constexpr
) -> Tile:
    """Rows' elements in host memory, the masks of their weights and state, and their entries."""
    table = table_of(rows, key)
    dim, offset, _, entry = describe(rows, table, VECTOR)
    row = key - load(rows.places, table * PLACE + KEY)
    mask = live[:, None] & (columns < dim[:, None])
    home = ((offset + row * dim) // VECTOR * VECTOR)[:, None] + columns
    return home, mask, mask & (key < trained)[:, None], entry + row


@triton.jit
def _swap(plane: Aligned, held: Tile, old: Tile, new: Tile, MASK: tl.constexpr) -> None:
    if new is not None:
        values = load(plane[1], new[0], new[MASK])
    if old is not None:
        store(plane[1], old[0], load(plane[2], held, old[MASK]), old[MASK])
    if new is not None:
        tl.debug_barrier()  # The slots have been read.
        store(plane[2], held, values, new[MASK])


@triton.jit
def _move(
    rows: Aligned, out: Ptr, into: Ptr, slots: Ptr, at: Tile, inside: Tile, no_key: Tile,
    trained: Tile, columns: Tile, VECTOR: tl.constexpr, PER_ROW: tl.constexpr,
    PUBLISH: tl.constexpr,
) -> None:  # fmt: skip
    slot = at
    if slots is not None:
        slot = load(slots, at, inside)
    old = None
    new = None
    if out is not None:
        key = load(out, at, inside)
        live = inside & (key != no_key)
        if slots is None:
            live = live & (load(rows.cache[1], slot, live) != 0)
        old = _home(rows, key, live, trained, columns, VECTOR)
    if into is not None:
        key = load(into, at, inside)
        live = inside & (key != no_key)
        new = _home(rows, key, live, trained, columns, VECTOR)
    held = (slot.to(tl.int64) * (rows.cache[2] // VECTOR) * VECTOR)[:, None] + columns
    _swap(rows.weights, held, old, new, 1)
    for i in tl.static_range(len(rows.states)):
        if not PER_ROW >> i & 1:
            _swap(rows.states[i], held, old, new, 2)
    if PUBLISH:
        store(rows.cache[0], new[3], slot, live)  # type: ignore[index]


@Kernel
def _transfer(
    rows: Aligned, out: Ptr, into: Ptr, slots: Ptr, count: Ptr, size: int, no_key: Long,
    trained: Long, WIDTH: tl.constexpr, VECTOR: tl.constexpr, PER_ROW: tl.constexpr,
    PUBLISH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Programs take blocks in turn, so that together they sweep host memory once, in order."""
    columns = tl.arange(0, WIDTH)[None, :]
    first = tl.program_id(0) * BLOCK
    if count is not None:
        size = load(count, first * 0)
    while first < size:
        at = first + tl.arange(0, BLOCK)
        wanted = True
        if PUBLISH:
            wanted = tl.max(((at < size) & (load(into, at, at < size) != no_key)).to(tl.int32)) > 0
        if wanted:
            _move(
                rows, out, into, slots, at, at < size, no_key, trained, columns, VECTOR, PER_ROW,
                PUBLISH,
            )  # fmt: skip
        first += tl.num_programs(0) * BLOCK
