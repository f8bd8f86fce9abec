"""Finds a row, in device memory, host memory or a cache slot, at the moment that it is used."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import base, guard, last_at_most, load
from sharded_tbe.kernels.launch import Aligned, Bound, Tile
from sharded_tbe.kernels.layout import (
    DIM,
    ENTRY,
    KEY,
    OFFSET,
    PLACE,
    SLOTS,
    TIER,
    Layout,
    Place,
)
from sharded_tbe.storage.graphs import Sorter

# Weights or one optimizer state: a flat buffer for each tier in use. Per-row state has one
# buffer, on the device, indexed by key.
Plane = tuple[torch.Tensor, ...]

# An entry of the cache's index is a slot, a slot plus PENDING (the row is still in host memory,
# and will move there), or negative (no slot; see `policy.py`).
PENDING = tl.constexpr(1 << 30)


class Buffers(NamedTuple):
    """What kernels get of a `Store`."""

    places: torch.Tensor
    tables: int
    edges: torch.Tensor  # the first key of each bucket, then `no_key`
    weights: Plane
    states: tuple[Plane, ...]
    cache: tuple[Any, ...]  # (index, dirty flags, elements in a slot), or nothing


@dataclass
class Store:
    """A module's rows."""

    layout: Layout
    device: torch.device
    weights: Plane
    states: dict[str, Plane] = field(default_factory=dict)
    per_row: frozenset[str] = frozenset()
    index: torch.Tensor | None = None
    dirty: torch.Tensor | None = None
    slot_dim: int = 0
    page_bits: int = 0  # a page of host memory has 2**page_bits elements
    checked: bool = False
    bound: Bound = field(init=False)
    sorter: Sorter = field(init=False)
    _scratch: torch.Tensor | None = None

    def bind(self, checked: bool) -> None:
        """Gather the buffers for kernels, once all are allocated."""
        self.checked = checked
        places = torch.tensor(self.layout.places, device=self.device)
        edges = places.new_tensor([*(b.keys.start for b in self.layout.buckets), self.layout.rows])
        self.sorter = Sorter(self.device, self.layout.key_dtype, checked)
        cache = () if self.index is None else (self.index, self.dirty, self.slot_dim)
        states = tuple(self.states.values())
        self.bound = Bound(Buffers(places, len(places), edges, self.weights, states, cache))

    def scratch(self, size: int) -> torch.Tensor:
        """At least `size` floats for the model's stream. They are kept: autograd's thread wakes
        with cold caches, and one allocation there costs more than a launch."""
        if self._scratch is None or self._scratch.numel() < size:
            self._scratch = torch.empty(size, dtype=torch.float32, device=self.device)
        return self._scratch

    @cached_property
    def per_row_bits(self) -> int:
        return sum(1 << i for i, name in enumerate(self.states) if name in self.per_row)

    def home(self, plane: Plane, place: Place) -> torch.Tensor:
        """A table's `[rows, dim]` view in its own tier."""
        flat = plane[place.tier][place.offset : place.offset + place.rows * place.dim]
        return flat.view(place.rows, place.dim)

    def slots(self, plane: Plane, place: Place) -> torch.Tensor:
        return plane[SLOTS].view(-1, self.slot_dim)[:, : place.dim]


class Located:
    """The twin of `locate`, for some rows of one table."""

    def __init__(self, rows: Store, place: Place, ids: torch.Tensor) -> None:
        self.rows, self.place, self.ids = rows, place, ids.long()
        self.slots = self.hit = self.ids[:0]
        if rows.index is not None and place.entry >= 0:
            entries = rows.index[self.ids + place.entry]
            self.hit = (entries >= 0) & (entries < PENDING.value)
            self.slots = entries[self.hit].long()

    def read(self, plane: Plane) -> torch.Tensor:
        home = self.rows.home(plane, self.place)
        if not len(self.slots):
            return home.index_select(0, self.ids).float()
        values = home.new_empty(len(self.ids), self.place.dim)
        values[self.hit] = self.rows.slots(plane, self.place)[self.slots]
        values[~self.hit] = home[self.ids[~self.hit]]
        return values.float()

    def write(self, plane: Plane, values: torch.Tensor) -> None:
        ids = self.ids
        if self.rows.dirty is not None and len(self.slots):
            self.rows.slots(plane, self.place)[self.slots] = values[self.hit]
            self.rows.dirty[self.slots] = 1
            ids, values = ids[~self.hit], values[~self.hit]
        home = self.rows.home(plane, self.place)
        if self.rows.layout.vector == 4:  # torch copies an element at a time, so take wide ones
            wide = torch.complex128 if home.itemsize == 4 else torch.int64
            home, values = home.view(wide), values.contiguous().view(wide)
        home.index_copy_(0, ids, values)


@triton.jit
def table_of(rows: Aligned, key: Tile) -> Tile:
    return last_at_most(rows.places, KEY, rows.tables, rows.tables, key, PLACE)


@triton.jit
def describe(rows: Aligned, table: Tile, VECTOR: tl.constexpr) -> Tile:
    """A table's (dim, offset, tier, entry), with the dim in a form that shows its alignment."""
    line = table * PLACE
    dim = load(rows.places, line + DIM).to(tl.int32) // VECTOR * VECTOR
    offset = load(rows.places, line + OFFSET)
    tier = load(rows.places, line + TIER).to(tl.int32)
    return dim, offset, tier, load(rows.places, line + ENTRY)


@triton.jit
def locate(rows: Aligned, place: Tile, row: Tile, live: Tile, VECTOR: tl.constexpr) -> Tile:
    """Each row's (tier, offset, slot). The slot counts only where the tier is 2."""
    dim, first, tier, entry = place
    offset = first + row.to(tl.int64) * dim
    tier = tier + tl.zeros(row.shape, tl.int32)
    slot = tier
    if len(rows.cache) > 0:
        at = tl.where(entry >= 0, entry + row, -1)
        slot = load(rows.cache[0], at, live & (at >= 0), -1)
        hit = (slot >= 0) & (slot < PENDING)
        tier = tl.where(hit, 2, tier)
        offset = tl.where(hit, slot.to(tl.int64) * rows.cache[2], offset)
    return tier, offset // VECTOR * VECTOR, slot


@triton.jit
def _address(plane: Aligned, where: Tile, columns: Tile, mask: Tile, VECTOR: tl.constexpr) -> Tile:
    tier, offset = where[0], where[1]
    first = base(plane[0]) + offset
    for t in tl.static_range(1, len(plane)):
        first = tl.where(tier == t, base(plane[t]) + offset, first)
        # Newer Tritons forget the alignment across a select, and would load element by element.
        first = tl.multiple_of(first, VECTOR * first.dtype.element_ty.primitive_bitwidth // 8)
    if not isinstance(plane[0], tl.tensor):
        for t in tl.static_range(len(plane)):
            here = (tier == t)[:, None]
            mask = guard(plane[t], offset[:, None] + columns, mask & here) | (mask & ~here)
    return first[:, None] + columns, mask != 0


@triton.jit
def read(plane: Aligned, where: Tile, columns: Tile, mask: Tile, VECTOR: tl.constexpr) -> Tile:
    pointers, mask = _address(plane, where, columns, mask, VECTOR)
    return tl.load(pointers, mask, 0)


@triton.jit
def write(
    plane: Aligned, where: Tile, columns: Tile, mask: Tile, values: Tile, VECTOR: tl.constexpr
) -> None:
    pointers, mask = _address(plane, where, columns, mask, VECTOR)
    tl.store(pointers, values, mask)
