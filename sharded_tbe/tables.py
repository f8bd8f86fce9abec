"""Descriptions of embedding tables and of the cache that they share."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal

import torch

from sharded_tbe._util.checks import check_choice, check_count, check_fraction
from sharded_tbe._util.defaults import unstated
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.sizing import (
    MAX_ADMIT_AFTER,
    MAX_CAPACITY,
    MAX_CLOCK,
    MAX_SLOTS,
    Placement,
    Policy,
    sighting_counters,
)

__all__ = ["Cache", "DynamicTable", "Table"]

Pooling = Literal["sum", "mean", "none"]
BoundsCheck = Literal["fatal", "warning", "ignore"]

MAX_DIM = 4096
MAX_ROWS = 2**40
MAX_CACHE_BYTES = 2**50

_UNSTATED_HBM: Any = unstated("hbm")


@dataclass(frozen=True)
class Table:
    """One embedding table, and where its rows live.

    A `cached` table adds `cache_fraction` of its rows (0.2 by default), or `cache_rows` slots,
    to its module's cache, and either makes `cached` the default placement. `init` fills the
    `[rows, dim]` weights in place; without it they are uniform within `sqrt(1 / rows)` of zero. A
    `frozen` table is read but never trained.
    """

    name: str
    rows: int
    dim: int
    placement: Placement = _UNSTATED_HBM
    cache_fraction: float | None = None
    _: KW_ONLY
    cache_rows: int | None = None
    frozen: bool = False
    init: Callable[[torch.Tensor], object] | None = None

    def __post_init__(self) -> None:
        what = _check_shared_fields(self)
        object.__setattr__(self, "rows", check_count(f"{what}: rows", self.rows, 0, MAX_ROWS))


@dataclass(frozen=True)
class DynamicTable:
    """A table in which any int64 but -1 is an id, and gets one of `capacity` rows to itself.

    Training inserts an id once it has occurred `admit_after` times, which is counted in
    `admission_counters` counters. Its first weights are uniform within `init_scale` of zero. When
    the table is full, the id takes the row of the least recently (`lru`) or least often (`lfu`)
    used one. An id that `expire_after` steps in a row have not used loses its row. The other
    arguments are those of `Table`.
    """

    name: str
    capacity: int
    dim: int
    placement: Placement = _UNSTATED_HBM
    cache_fraction: float | None = None
    _: KW_ONLY
    cache_rows: int | None = None
    frozen: bool = False
    init_scale: float = 0.01
    admit_after: int = 1
    admission_counters: int | None = None
    evict: Policy = "lru"
    expire_after: int | None = None

    def __post_init__(self) -> None:
        what = _check_shared_fields(self)
        for name, high in (
            ("capacity", MAX_CAPACITY),
            ("admit_after", MAX_ADMIT_AFTER),
            ("admission_counters", MAX_CAPACITY),
            ("expire_after", MAX_CLOCK),
        ):
            value = getattr(self, name)
            if value is not None or name in ("capacity", "admit_after"):
                object.__setattr__(self, name, check_count(f"{what}: {name}", value, 1, high))
        check_choice(f"{what}: evict", self.evict, Policy)
        if not (isinstance(self.init_scale, Real) and 0 <= float(self.init_scale) < math.inf):
            raise InvalidValueError(
                f"{what}: init_scale must be a finite number, at least 0, not {self.init_scale!r}"
            )
        if self.admission_counters is not None and self.admit_after == 1:
            raise InvalidValueError(f"{what}: admission_counters needs admit_after above 1")

    @property
    def rows(self) -> int:
        """The rows of the ordinary table behind the key map."""
        return self.capacity

    @property
    def sighting_counters(self) -> int:
        """`admission_counters` or its default, and 0 if no id has to wait."""
        return sighting_counters(self.capacity, self.admit_after, self.admission_counters)


AnyTable = Table | DynamicTable


def _check_shared_fields(table: AnyTable) -> str:
    """Check and complete what both kinds of table have. Returns how messages name this one."""
    if not isinstance(table.name, str) or not table.name:
        raise InvalidValueError(f"a table's name must be a non-empty string, not {table.name!r}")
    what = f"table {table.name!r}"
    object.__setattr__(table, "dim", check_count(f"{what}: dim", table.dim, 1, MAX_DIM))
    if table.placement is _UNSTATED_HBM:
        has_cache = table.cache_fraction is not None or table.cache_rows is not None
        object.__setattr__(table, "placement", "cached" if has_cache else "hbm")
    check_choice(f"{what}: placement", table.placement, Placement)
    if table.cache_fraction is not None and table.cache_rows is not None:
        raise InvalidValueError(f"{what}: give cache_fraction or cache_rows, not both")
    if table.cache_fraction is not None:
        check_fraction(f"{what}: cache_fraction", table.cache_fraction)
    if table.cache_rows is not None:
        check_count(f"{what}: cache_rows", table.cache_rows, 1, MAX_SLOTS)
    return what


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
            raise InvalidValueError("size the cache by rows or by bytes, not both")
        for name, low, high in (
            ("rows", 1, MAX_SLOTS),
            ("bytes", 1, MAX_CACHE_BYTES),
            ("staging_rows", 0, MAX_SLOTS),
        ):
            if getattr(self, name) is not None:
                check_count(f"cache {name}", getattr(self, name), low, high)
