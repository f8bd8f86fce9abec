"""Finds a row, in device memory, host memory or a cache slot, at the moment that it is used.

`read` and `write` are the only code that knows how a trained row is stored, apart from the cache's
copies. `quantized/words.py` knows the same of a served one.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import base, guard, last_at_most, last_at_most_nearby, load
from sharded_tbe.kernels.buffers import PENDING, BufferArgs, Buffers, Tiers
from sharded_tbe.kernels.launch import Ptr, Tile
from sharded_tbe.kernels.layout import (
    DEVICE,
    DIM,
    FIRST_ENTRY,
    FIRST_KEY,
    HOST,
    OFFSET,
    SLOTS,
    TABLE_FIELDS,
    TIER,
    TableLayout,
)


class Located:
    """Some rows of one table, wherever they are now. The twin of `locate`, `read` and `write`.

    Without `use_cache`, all of them are taken to be in the table's own tier.
    """

    def __init__(
        self, buffers: Buffers, table: TableLayout, ids: torch.Tensor, use_cache: bool = True
    ) -> None:
        self.buffers = buffers
        self.table = table
        self.ids = ids.long()
        self.slots = self.hit = self.ids[:0]
        if use_cache and buffers.cache is not None and table.cached:
            entries = buffers.cache.entries[self.ids + table.first_entry]
            self.hit = (entries >= 0) & (entries < PENDING.value)
            self.slots = entries[self.hit].long()

    def read(self, tiers: Tiers) -> torch.Tensor:
        """A copy of the rows, in the type that they are stored in."""
        home, device = self.buffers.home(tiers, self.table), self.ids.device
        if tiers.per_row or not len(self.slots):
            return home.index_select(0, self.ids.to(home.device)).to(device)
        values = home.new_empty(len(self.ids), self.table.dim, device=device)
        values[self.hit] = self.buffers.in_slots(tiers, self.table)[self.slots]
        values[~self.hit] = home[self.ids[~self.hit].to(home.device)].to(device)
        return values

    def write(self, tiers: Tiers, values: torch.Tensor) -> None:
        """Replace the rows, whose ids must be distinct."""
        home, ids = self.buffers.home(tiers, self.table), self.ids
        if not tiers.per_row and len(self.slots):
            # The flags come first, so that an interruption leaves no changed slot marked clean.
            self.buffers.require_cache().dirty[self.slots] = 1
            self.buffers.in_slots(tiers, self.table)[self.slots] = values[self.hit]
            ids, values = ids[~self.hit], values[~self.hit]
        ids, values = ids.to(home.device), values.to(home.device)
        if not tiers.per_row and self.buffers.layout.vector == 4:
            # torch copies one element at a time, so four of ours are passed off as one.
            wide = torch.complex128 if home.itemsize == 4 else torch.int64
            home, values = home.view(wide), values.contiguous().view(wide)
        home.index_copy_(0, ids, values)


class TableInfo(NamedTuple):
    """The fields of a `TableLayout` that find a row, for one table or for a block of them."""

    dim: Tile
    offset: Tile
    tier: Tile
    first_entry: Tile


class Location(NamedTuple):
    """Where each of a block of rows is."""

    tier: Tile
    offset: Tile  # Of its first element, in the buffer of that tier.
    slot: Tile  # This has a meaning only where the tier is SLOTS.


@triton.jit
def table_of(buffers: BufferArgs, key: Tile) -> Tile:
    count = buffers.table_count
    return last_at_most(buffers.tables, FIRST_KEY, count, count, key, TABLE_FIELDS)


@triton.jit
def table_of_sorted(buffers: BufferArgs, key: Tile, low_key: Tile, high_key: Tile) -> Tile:
    """`table_of` a block of sorted keys, from the scalar `low_key` to `high_key`."""
    tables, count = buffers.tables, buffers.table_count
    return last_at_most_nearby(tables, FIRST_KEY, count, key, low_key, high_key, TABLE_FIELDS)


@triton.jit
def table_field(buffers: BufferArgs, table: Tile, FIELD: tl.constexpr) -> Tile:
    return load(buffers.tables, table * TABLE_FIELDS + FIELD)


@triton.jit
def show_alignment(buffers: BufferArgs, elements: Tile) -> Tile:
    """The same number, in a form from which the compiler learns that it may use wide accesses."""
    return elements // buffers.vector * buffers.vector


@triton.jit
def table_info(buffers: BufferArgs, table: Tile) -> TableInfo:
    return TableInfo(
        dim=show_alignment(buffers, table_field(buffers, table, DIM).to(tl.int32)),
        offset=table_field(buffers, table, OFFSET),
        tier=table_field(buffers, table, TIER).to(tl.int32),
        first_entry=table_field(buffers, table, FIRST_ENTRY),
    )


@triton.jit
def locate(buffers: BufferArgs, info: TableInfo, row: Tile, live: Tile) -> Location:
    offset = info.offset + row.to(tl.int64) * info.dim
    tier = info.tier + tl.zeros(row.shape, tl.int32)
    slot = tier
    if buffers.cache is not None:
        entry = tl.where(info.first_entry >= 0, info.first_entry + row, -1)
        slot = load(buffers.cache.entries, entry, live & (entry >= 0), -1)
        hit = (slot >= 0) & (slot < PENDING)
        tier = tl.where(hit, SLOTS, tier)
        offset = tl.where(hit, slot.to(tl.int64) * buffers.cache.slot_dim, offset)
    return Location(tier, show_alignment(buffers, offset), slot)


@triton.jit
def _prefer(first: Tile, buffer: Ptr, here: Tile, offset: Tile, VECTOR: tl.constexpr) -> Tile:
    """The addresses `first`, with those of the rows that are `here` pointing into `buffer`."""
    first = tl.where(here, base(buffer) + offset, first)
    # Newer Tritons forget the alignment across a select, and would load element by element.
    return tl.multiple_of(first, VECTOR * first.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def _guard_tier(buffer: Ptr, here: Tile, elements: Tile, mask: Tile) -> Tile:
    return guard(buffer, elements, mask & here[:, None]) | (mask & ~here[:, None])


@triton.jit
def _addresses(
    buffers: BufferArgs, tiers: Tiers, location: Location, columns: Tile, mask: Tile
) -> tuple[Tile, Tile]:
    """The address of each element of the rows, and the mask under which to use them."""
    tier, offset = location.tier, location.offset
    first = base(tiers.device) + offset
    if tiers.host is not None:
        first = _prefer(first, tiers.host, tier == HOST, offset, buffers.vector)
    if tiers.slots is not None:
        first = _prefer(first, tiers.slots, tier == SLOTS, offset, buffers.vector)
    if not isinstance(tiers.device, tl.tensor):  # Accesses are checked.
        elements = offset[:, None] + columns
        mask = _guard_tier(tiers.device, tier == DEVICE, elements, mask)
        if tiers.host is not None:
            mask = _guard_tier(tiers.host, tier == HOST, elements, mask)
        if tiers.slots is not None:
            mask = _guard_tier(tiers.slots, tier == SLOTS, elements, mask)
    return first[:, None] + columns, mask != 0


@triton.jit
def read(buffers: BufferArgs, tiers: Tiers, location: Location, columns: Tile, mask: Tile) -> Tile:
    """A `[rows, width]` tile in fp32, with zeros outside `mask`."""
    return read_stored(buffers, tiers, location, columns, mask).to(tl.float32)


@triton.jit
def read_stored(
    buffers: BufferArgs, tiers: Tiers, location: Location, columns: Tile, mask: Tile
) -> Tile:
    """The same in the type of the buffer."""
    addresses, mask = _addresses(buffers, tiers, location, columns, mask)
    return tl.load(addresses, mask, 0)


@triton.jit
def write(
    buffers: BufferArgs, tiers: Tiers, location: Location, columns: Tile, mask: Tile, values: Tile
) -> None:
    addresses, mask = _addresses(buffers, tiers, location, columns, mask)
    tl.store(addresses, values, mask)
