"""Copies rows, with their elementwise state, between host memory and cache slots.

A slot's key and dirty flag change here, together with its data. So at any moment host memory and
the dirty slots together hold every row's newest value, whatever the index says.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.buffers import BufferArgs, Buffers, Tiers
from sharded_tbe.kernels.cache.slots import entries_torch
from sharded_tbe.kernels.launch import Ptr, Tile, kernel
from sharded_tbe.kernels.layout import FIRST_KEY
from sharded_tbe.kernels.rows import show_alignment, table_field, table_info, table_of
from sharded_tbe.kernels.tiles import (
    COPY_PROGRAMS,
    COPY_WARPS,
    LATE_COPY_PROGRAMS,
    shared_grid,
    tiles,
)
from sharded_tbe.sizing import PAGE_BYTES

_CPU_BLOCK = 1 << 24  # The CPU copies this many elements at once, which bounds its temporaries.


class Transfer(NamedTuple):
    """For each i < `length`: write slot `slots[i]` to row `evicted[i]`, then load `loaded[i]`.

    Keys may be `no_key`, and either list may be None. There are four uses:

    - the early copies of a sweep have both lists, and give each slot its new key;
    - its late copies have only `loaded`, and also point the index at the slots, which were pending;
    - a flush has only `evicted`, and no `slots`: i is the slot, and only dirty rows are written;
    - the reload after a flush has only `loaded`, and no `slots`.
    """

    evicted: Ptr
    loaded: Ptr
    slots: Ptr = None
    length: Ptr = None

    @property
    def is_late(self) -> bool:
        return self.evicted is None and self.slots is not None


def transfer_torch(buffers: Buffers, job: Transfer) -> None:
    cache, no_key = buffers.require_cache(), buffers.layout.no_key
    length = len(cache.slot_keys) if job.length is None else int(job.length)
    if job.evicted is not None:
        keys = job.evicted[:length]
        wanted = (keys != no_key) & (cache.dirty != 0 if job.slots is None else True)
        slots = _wanted_slots(job, wanted)
        _copy_torch(buffers, keys[wanted], slots, to_host=True)
        cache.dirty[slots] = 0
    if job.loaded is not None:
        keys = job.loaded[:length]
        wanted = keys != no_key
        slots = _wanted_slots(job, wanted)
        _copy_torch(buffers, keys[wanted], slots, to_host=False)
        if job.is_late:
            cache.slot_keys[slots] = keys[wanted]
            cache.entries[entries_torch(buffers, keys[wanted]).entry] = slots
        elif job.slots is not None:
            cache.slot_keys[job.slots[:length]] = keys


def _wanted_slots(job: Transfer, wanted: torch.Tensor) -> torch.Tensor:
    positions = wanted.nonzero().flatten().int()
    return positions if job.slots is None else job.slots[positions]


def _copy_torch(buffers: Buffers, keys: torch.Tensor, slots: torch.Tensor, to_host: bool) -> None:
    keys, order = keys.sort()
    slots = slots[order]
    states = [tiers for tiers in buffers.states.values() if not tiers.per_row]
    for table, span in buffers.layout.split(keys):
        if span.start == span.stop:
            continue
        trained = table.first_key < buffers.layout.trained_rows
        block = _CPU_BLOCK // table.dim
        for some_keys, at in zip(keys[span].split(block), slots[span].split(block), strict=True):
            ids = some_keys.long() - table.first_key
            for tiers in [buffers.weights, *states] if trained else [buffers.weights]:
                home, in_slots = buffers.home(tiers, table), buffers.in_slots(tiers, table)
                if to_host:
                    home[ids] = in_slots[at]
                else:
                    in_slots[at] = home[ids]


def transfer_triton(buffers: Buffers, job: Transfer) -> None:
    width = 1 << (buffers.require_cache().slot_dim - 1).bit_length()
    size = (job.loaded if job.evicted is None else job.evicted).numel()
    # Unaligned rows need more registers for their addresses, and so do rows with state.
    block = tiles(width).copied
    if buffers.layout.vector == 1:
        block //= 2
    if buffers.has_elementwise_state:
        block //= 2
    _transfer(
        shared_grid(size, block, LATE_COPY_PROGRAMS if job.is_late else COPY_PROGRAMS),
        buffers.args,
        job,
        size,
        buffers.weights.host.nbytes // PAGE_BYTES,
        warps=COPY_WARPS,
        checked=buffers.checked,
        BLOCK=block,
        WIDTH=width,
        LATE=job.is_late,
    )


class _HostRows(NamedTuple):
    """A block of rows in host memory."""

    elements: Tile  # The offset of each element: `[rows, width]`.
    weight_mask: Tile
    state_mask: Tile  # Frozen tables have no state.
    entry: Tile  # In the cache's index.


@triton.jit
def _host_rows(buffers: BufferArgs, key: Tile, live: Tile, columns: Tile) -> _HostRows:
    table = table_of(buffers, key)
    info = table_info(buffers, table)
    row = key - table_field(buffers, table, FIRST_KEY)
    mask = live[:, None] & (columns < info.dim[:, None])
    return _HostRows(
        elements=show_alignment(buffers, info.offset + row * info.dim)[:, None] + columns,
        weight_mask=mask,
        state_mask=mask & (key < buffers.trained_rows)[:, None],
        entry=info.first_entry + row,
    )


@triton.jit
def _mask_of(rows: _HostRows, IS_STATE: tl.constexpr) -> Tile:
    if IS_STATE:
        return rows.state_mask
    else:
        return rows.weight_mask


@triton.jit
def _swap(
    tiers: Tiers, in_slots: Tile, old: _HostRows, new: _HostRows, IS_STATE: tl.constexpr
) -> None:
    """Write the slots to the `old` rows and fill them from the `new` ones. Either may be None."""
    if new is not None:
        incoming = load(tiers.host, new.elements, _mask_of(new, IS_STATE))
    if old is not None:
        mask = _mask_of(old, IS_STATE)
        store(tiers.host, old.elements, load(tiers.slots, in_slots, mask), mask)
    if new is not None:
        tl.debug_barrier()  # All threads have now read the slots.
        store(tiers.slots, in_slots, incoming, _mask_of(new, IS_STATE))


@triton.jit
def _move_block(
    buffers: BufferArgs,
    job: Transfer,
    position: Tile,
    inside: Tile,
    columns: Tile,
    LATE: tl.constexpr,
) -> None:
    slot = position
    if job.slots is not None:
        slot = load(job.slots, position, inside)
    old = None
    new = None
    if job.evicted is not None:
        old_key = load(job.evicted, position, inside)
        written = inside & (old_key != buffers.no_key)
        if job.slots is None:
            written = written & (load(buffers.cache.dirty, slot, written) != 0)
        old = _host_rows(buffers, old_key, written, columns)
    if job.loaded is not None:
        new_key = load(job.loaded, position, inside)
        filled = inside & (new_key != buffers.no_key)
        new = _host_rows(buffers, new_key, filled, columns)

    first = slot.to(tl.int64) * (buffers.cache.slot_dim // buffers.vector) * buffers.vector
    in_slots = first[:, None] + columns
    _swap(buffers.weights, in_slots, old, new, IS_STATE=False)
    for i in tl.static_range(buffers.state_count):
        if not buffers.states[i].per_row:
            _swap(buffers.states[i], in_slots, old, new, IS_STATE=True)

    if job.evicted is not None:
        if job.slots is None:
            tl.debug_barrier()  # All threads have now read the flags.
        store(buffers.cache.dirty, slot, 0, written)
    if LATE:
        store(buffers.cache.slot_keys, slot, new_key, filled)
        store(buffers.cache.entries, new.entry, slot, filled)  # type: ignore[union-attr]
    elif job.slots is not None:
        store(buffers.cache.slot_keys, slot, new_key, inside)


@triton.jit
def _positions(done: Tile, length: Tile, pages: Tile, BLOCK: tl.constexpr) -> Tile:
    """The block of positions in the lists that comes after `done` positions.

    Where rows lie close together the link bounds their speed, and where they lie apart translation
    does. A block that takes from both halves of the lists keeps both busy. But the GPU then has to
    keep twice the pages translated, which costs more than it gains with fewer rows than the host
    tables have `pages`.
    """
    HALF: tl.constexpr = (BLOCK + 1) // 2
    lane = tl.arange(0, BLOCK)
    second_half = tl.cdiv(length, BLOCK) * HALF
    from_both = done // 2 + lane % HALF + lane // HALF * second_half
    return tl.where((length > pages) & (BLOCK > 1), from_both, done + lane)


@kernel
def _transfer(
    buffers: BufferArgs,
    job: Transfer,
    size: int,
    pages: int,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    LATE: tl.constexpr,
) -> None:
    """Programs take blocks in turn, so that together they sweep host memory once."""
    columns = tl.arange(0, WIDTH)[None, :]
    done = tl.program_id(0) * BLOCK
    length = size
    if job.length is not None:
        length = load(job.length, 0)
    while done < length:
        position = _positions(done, length, pages, BLOCK)
        inside = position < length
        any_rows = True
        if LATE:  # Most blocks have no late row.
            late = inside & (load(job.loaded, position, inside) != buffers.no_key)
            any_rows = tl.max(late.to(tl.int32)) > 0
        if any_rows:
            _move_block(buffers, job, position, inside, columns, LATE)
        done += tl.num_programs(0) * BLOCK
