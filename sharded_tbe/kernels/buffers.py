"""The tensors that hold a module's rows, as the kernels see them. `storage/` allocates them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
import triton.language as tl

from sharded_tbe.kernels.groups import group_buckets
from sharded_tbe.kernels.launch import Aligned, Long
from sharded_tbe.kernels.layout import HOST, Layout, TableLayout
from sharded_tbe.kernels.lowering import Bound

# An entry of the cache's index is a slot, or a slot plus PENDING (the row is still in host memory,
# and will move there), or negative (the row has no slot; see `cache/slots.py`).
PENDING = tl.constexpr(1 << 30)


class Tiers(NamedTuple):
    """The weights, or one kind of optimizer state, as a flat buffer in each tier that is in use.

    State with one value per row is all on the device, and is indexed by key.
    """

    device: Aligned
    host: Aligned = None
    slots: Aligned = None
    per_row: tl.constexpr = tl.constexpr(False)


class CacheIndex(NamedTuple):
    """What a kernel needs of the cache in order to find a row and to write it."""

    entries: Aligned  # One for each row that the cache serves.
    slot_keys: Aligned  # The key of the row that each slot holds, or `no_key`.
    dirty: Aligned  # For each slot, whether its row is newer than the one in host memory.
    slot_dim: int  # The elements in a slot: the dim of the widest table that the cache serves.


class BufferArgs(NamedTuple):
    """What kernels get of `Buffers`."""

    tables: Aligned  # A line for each `TableLayout`.
    table_count: int
    bucket_keys: Aligned  # The first key of each bucket, and then `no_key`.
    no_key: Long
    trained_rows: Long
    weights: Tiers
    states: tuple[Tiers, ...]
    state_count: tl.constexpr
    cache: CacheIndex  # None without a cache, and then the cache's own kernels never run.
    vector: tl.constexpr


class Buffers:
    """A module's weights, optimizer state and cache index, with the layout that they follow.

    Every operation takes this first. With `checked`, kernels check each of their accesses.
    """

    def __init__(
        self,
        layout: Layout,
        weights: Tiers,
        states: Mapping[str, Tiers],
        cache: CacheIndex | None,
        checked: bool,
    ) -> None:
        self.layout = layout
        self.weights = weights
        self.states = states
        self.per_row_states = {name: each.device for name, each in states.items() if each.per_row}
        self.has_elementwise_state = len(self.per_row_states) < len(states)
        self.cache = cache
        self.checked = checked
        self.device: torch.device = weights.device.device
        self.dtype: torch.dtype = weights.device.dtype
        self.groups = group_buckets(layout.buckets, checked)
        self.tables = torch.tensor(layout.tables, device=self.device)
        bucket_keys = [bucket.first_key for bucket in layout.buckets] + [layout.no_key]
        arguments = BufferArgs(
            tables=self.tables,
            table_count=len(layout.tables),
            bucket_keys=self.tables.new_tensor(bucket_keys),
            no_key=layout.no_key,
            trained_rows=layout.trained_rows,
            weights=weights,
            states=tuple(states.values()),
            state_count=tl.constexpr(len(states)),
            cache=cache,  # type: ignore[arg-type]
            vector=tl.constexpr(layout.vector),
        )
        self.args = Bound(arguments)

    def home(self, tiers: Tiers, table: TableLayout) -> torch.Tensor:
        """A table's view in its own tier: `[rows, dim]`, or `[rows]` for per-row state."""
        if tiers.per_row:
            return tiers.device[table.first_key : table.first_key + table.rows]
        flat = tiers.host if table.tier == HOST.value else tiers.device
        return flat[table.offset : table.offset + table.rows * table.dim].view(
            table.rows, table.dim
        )

    def in_slots(self, tiers: Tiers, table: TableLayout) -> torch.Tensor:
        """A `[slots, dim]` view of the cache, as wide as `table`."""
        return tiers.slots.view(-1, self.require_cache().slot_dim)[:, : table.dim]

    def require_cache(self) -> CacheIndex:
        assert self.cache is not None, "only a module with a cache runs the cache's operations"
        return self.cache


class Workspace:
    """Scratch memory for the model's stream.

    It is kept between steps because autograd's thread wakes with cold caches, and one allocation
    there costs more than a launch.
    """

    def __init__(self, device: torch.device) -> None:
        self._floats = torch.empty(0, dtype=torch.float32, device=device)

    def floats(self, count: int) -> torch.Tensor:
        """At least `count` of them, with any values."""
        if self._floats.numel() < count:
            self._floats = self._floats.new_empty(count)
        return self._floats
