"""Descriptions of embedding tables and of the cache that they share."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch

from sharded_tbe._util.checks import check_choice, check_count, check_fraction
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.sizing import MAX_SLOTS, Placement, Policy

__all__ = ["Cache", "Table"]

Pooling = Literal["sum", "mean", "none"]
BoundsCheck = Literal["fatal", "warning", "ignore"]

MAX_DIM = 4096
MAX_ROWS = 2**40
MAX_CACHE_BYTES = 2**50


class _Unstated(str):
    """A default that can be told from the same word given as an argument."""


_UNSTATED_HBM: Any = _Unstated("hbm")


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
        if not isinstance(self.name, str) or not self.name:
            raise InvalidValueError(f"a table's name must be a non-empty string, not {self.name!r}")
        table = f"table {self.name!r}"
        object.__setattr__(self, "rows", check_count(f"{table}: rows", self.rows, 0, MAX_ROWS))
        object.__setattr__(self, "dim", check_count(f"{table}: dim", self.dim, 1, MAX_DIM))
        if self.placement is _UNSTATED_HBM:
            has_cache = self.cache_fraction is not None or self.cache_rows is not None
            object.__setattr__(self, "placement", "cached" if has_cache else "hbm")
        check_choice(f"{table}: placement", self.placement, Placement)
        if self.cache_fraction is not None and self.cache_rows is not None:
            raise InvalidValueError(f"{table}: give cache_fraction or cache_rows, not both")
        if self.cache_fraction is not None:
            check_fraction(f"{table}: cache_fraction", self.cache_fraction)
        if self.cache_rows is not None:
            check_count(f"{table}: cache_rows", self.cache_rows, 1, MAX_SLOTS)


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
