"""Descriptions of embedding tables and of the cache that they share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch

from sharded_tbe._util.checks import check_choice, check_count, check_fraction
from sharded_tbe.sizing import (
    DEFAULT_CACHE_FRACTION,
    MAX_SLOTS,
    MAX_STAGING_SLOTS,
    ROWS_PER_STAGING_SLOT,
    Placement,
    Policy,
)

__all__ = ["Cache", "Table"]

Pooling = Literal["sum", "mean", "none"]
BoundsCheck = Literal["fatal", "warning", "ignore"]

MAX_DIM = 4096
MAX_ROWS = 2**40


@dataclass(frozen=True)
class Table:
    """One embedding table, and where its rows live.

    A `cached` table adds `cache_fraction` of its rows (0.2 by default), or `cache_rows` slots,
    to its module's cache. `init` fills the `[rows, dim]` weights in place; without it they are
    uniform within `sqrt(1 / rows)` of zero. A `frozen` table is read but never trained.
    """

    name: str
    rows: int
    dim: int
    placement: Placement = "hbm"
    cache_fraction: float | None = None
    _: KW_ONLY
    cache_rows: int | None = None
    frozen: bool = False
    init: Callable[[torch.Tensor], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a table's name must be a non-empty string, not {self.name!r}")
        table = f"table {self.name!r}"
        object.__setattr__(self, "rows", check_count(f"{table}: rows", self.rows, 0, MAX_ROWS))
        object.__setattr__(self, "dim", check_count(f"{table}: dim", self.dim, 1, MAX_DIM))
        check_choice(f"{table}: placement", self.placement, Placement)
        if self.cache_fraction is not None and self.cache_rows is not None:
            raise ValueError(f"{table}: give cache_fraction or cache_rows, not both")
        if self.cache_fraction is not None:
            check_fraction(f"{table}: cache_fraction", self.cache_fraction)
        if self.cache_rows is not None:
            check_count(f"{table}: cache_rows", self.cache_rows, 1, MAX_SLOTS)

    def _slots(self) -> int:
        fraction = self.cache_fraction or DEFAULT_CACHE_FRACTION
        return min(self.rows, self.cache_rows or math.ceil(round(fraction * self.rows, 6)))


@dataclass(frozen=True, kw_only=True)
class Cache:
    """The cache that a module's `cached` and `uvm` tables share.

    By default it has the slots that the `cached` tables ask for; `rows` replaces that sum.
    `uvm` tables add `staging_rows` slots for the batches in flight: by default one for every 32
    of their rows, and at most 2**20. With 0 they bypass the cache and are used in place.
    `bytes` sizes the whole cache instead, bookkeeping and staging included.
    """

    policy: Policy = "lfu"
    rows: int | None = None
    bytes: int | None = None
    staging_rows: int | None = None

    def __post_init__(self) -> None:
        check_choice("cache policy", self.policy, Policy)
        if self.rows is not None and self.bytes is not None:
            raise ValueError("size the cache by rows or by bytes, not both")
        for name, low, high in (
            ("rows", 1, MAX_SLOTS),
            ("bytes", 1, 2**50),
            ("staging_rows", 0, MAX_SLOTS),
        ):
            if getattr(self, name) is not None:
                check_count(f"cache {name}", getattr(self, name), low, high)

    def _serves(self, table: Table) -> bool:
        return table.placement == "cached" or (table.placement == "uvm" and self.staging_rows != 0)

    def _slots(self, tables: Sequence[Table], slot_bytes: int, index_bytes: int) -> int:
        """The number of slots for `tables`, given the cost of a slot and of their index."""
        rows = sum(t.rows for t in tables)
        if self.bytes is not None:
            slots = (self.bytes - index_bytes) // slot_bytes
            if slots < 1:
                names = ", ".join(repr(t.name) for t in tables)
                raise ValueError(
                    f"a cache of {self.bytes:,} bytes is too small for tables {names}: their "
                    f"index and one slot take {index_bytes + slot_bytes:,} bytes"
                )
        else:
            cached = [t for t in tables if t.placement == "cached"]
            staged = sum(t.rows for t in tables if t.placement == "uvm")
            slots = (self.rows or sum(t._slots() for t in cached)) if cached else 0
            staging = min(math.ceil(staged / ROWS_PER_STAGING_SLOT), MAX_STAGING_SLOTS)
            slots += min(staged, self.staging_rows or staging)
        return check_count("the number of cache slots", min(slots, rows), 1, MAX_SLOTS)
