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
from sharded_tbe.kernels.tiles import COPY_PROGRAMS, shared_grid, tiles


class Transfer(NamedTuple):
    """Row `keys[i]` and slot `slots[order[i]]`, for i < `count`. Keys may be `no_key`.

    Without `slots`, key i goes with slot i, and only dirty rows are written to the host.
    """

    keys: torch.Tensor
    slots: torch.Tensor | None = None
    order: torch.Tensor | None = None
    count: torch.Tensor | None = None
    to_host: bool = False
    publish: bool = False  # point the index at the slots, which were pending


def transfer_torch(rows: Store, job: Transfer) -> None:
    assert rows.index is not None
    assert rows.dirty is not None
    slots = torch.arange(len(job.keys)) if job.slots is None else job.slots
    slots = slots if job.order is None else slots[job.order]
    wanted = job.keys != rows.layout.no_key
    if job.to_host and job.slots is None:
        wanted &= rows.dirty != 0
    keys, order = job.keys[wanted].sort()
    slots = slots[wanted][order]
    states = [plane for name, plane in rows.states.items() if name not in rows.per_row]
    for place, span in rows.layout.split(keys):
        if span.start == span.stop:
            continue
        planes = [rows.weights, *(states if place.key < rows.layout.trained_rows else ())]
        block = (1 << 24) // place.dim
        for ids, at in zip(keys[span].split(block), slots[span].split(block), strict=True):
            ids = ids.long() - place.key
            for plane in planes:
                if job.to_host:
                    rows.home(plane, place)[ids] = rows.slots(plane, place)[at]
                else:
                    rows.slots(plane, place)[at] = rows.home(plane, place)[ids]
            if job.publish:
                rows.index[ids + place.entry] = at


def transfer_triton(rows: Store, job: Transfer) -> None:
    width = 1 << (rows.slot_dim - 1).bit_length()
    block, size = tiles(width).copied, job.keys.numel()
    # Late rows are rare and hold the model up, so many programs look for them.
    _transfer(
        shared_grid(size, block, 256 if job.publish else COPY_PROGRAMS), rows.bound, *job[:4], size,
        rows.layout.no_key, rows.layout.trained_rows, int(job.publish), warps=16,
        checked=rows.checked, WIDTH=width, VECTOR=rows.layout.vector, PER_ROW=rows.per_row_bits,
        TO_HOST=job.to_host, BLOCK=block,
    )  # fmt: skip


@triton.jit
def _copy(plane: Aligned, home: Tile, slot: Tile, mask: Tile, TO_HOST: tl.constexpr) -> None:
    if TO_HOST:
        store(plane[1], home, load(plane[2], slot, mask), mask)
    else:
        store(plane[2], slot, load(plane[1], home, mask), mask)


@Kernel
def _transfer(
    rows: Aligned, keys: Ptr, slots: Ptr, order: Ptr, count: Ptr, size: int, no_key: Long,
    trained: Long, publish: int, WIDTH: tl.constexpr, VECTOR: tl.constexpr,
    PER_ROW: tl.constexpr, TO_HOST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Programs take blocks in turn, so that together they sweep host memory in order."""
    columns = tl.arange(0, WIDTH)[None, :]
    first = tl.program_id(0) * BLOCK
    if count is not None:
        size = load(count, first * 0)
    while first < size:
        at = first + tl.arange(0, BLOCK)
        key = load(keys, at, at < size)
        live = (at < size) & (key != no_key)
        slot = at
        if order is not None:
            slot = load(order, slot, live).to(tl.int32)
        if slots is not None:
            slot = load(slots, slot, live)
        elif TO_HOST:
            live = live & (load(rows.cache[1], slot, live) != 0)
        table = table_of(rows, key)
        dim, offset, _, entry = describe(rows, table, VECTOR)
        row = key - load(rows.places, table * PLACE + KEY)
        home = ((offset + row * dim) // VECTOR * VECTOR)[:, None] + columns
        held = (slot.to(tl.int64) * (rows.cache[2] // VECTOR) * VECTOR)[:, None] + columns
        mask = live[:, None] & (columns < dim[:, None])
        _copy(rows.weights, home, held, mask, TO_HOST)
        for i in tl.static_range(len(rows.states)):
            if not PER_ROW >> i & 1:
                _copy(rows.states[i], home, held, mask & (key < trained)[:, None], TO_HOST)
        store(rows.cache[0], entry + row, slot, live & (publish != 0))
        first += tl.num_programs(0) * BLOCK
