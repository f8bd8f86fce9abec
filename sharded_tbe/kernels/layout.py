"""How a module's tables are numbered and where their rows lie.

Every row of a module has one *key*: its table's first key plus its id. Tables are ordered so that
those with the same tile width have one range of keys, a *bucket*, and frozen tables come last.
Buffers follow the same order, so sorted keys are sorted addresses.
"""

import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from sharded_tbe.tables import AnyTable, Pooling

# The tiers of memory. A table's home is DEVICE or HOST, and SLOTS is the cache.
DEVICE, HOST, SLOTS = (tl.constexpr(tier) for tier in range(3))
NOT_CACHED = -1


class TableLayout(NamedTuple):
    """One table's part of a `Layout`. Kernels read these as the lines of an int64 array."""

    first_key: int
    rows: int
    dim: int
    offset: int  # Of its first element, in the buffer of its tier.
    tier: int
    first_entry: int  # Of its row 0 in the cache's index, or NOT_CACHED.
    seed: int
    number: int  # Its position in the user's list of tables.

    @property
    def cached(self) -> bool:
        return self.first_entry != NOT_CACHED


FIRST_KEY, ROWS, DIM, OFFSET, TIER, FIRST_ENTRY, SEED = (
    tl.constexpr(TableLayout._fields.index(name))
    for name in ("first_key", "rows", "dim", "offset", "tier", "first_entry", "seed")
)
TABLE_FIELDS = tl.constexpr(len(TableLayout._fields))


class BucketKind(NamedTuple):
    """What the tables of one bucket share. Buckets are sorted by this."""

    frozen: bool
    width: int  # Of a tile: the dim, rounded up to a power of two.

    @classmethod
    def of(cls, table: AnyTable) -> "BucketKind":
        return cls(table.frozen, 1 << (table.dim - 1).bit_length())


@dataclass(frozen=True)
class Bucket:
    """Neighbouring tables that have the same tiles."""

    width: int
    frozen: bool
    tables: range  # Positions in `Layout.tables`.
    first_key: int


class Layout:
    """The order of a module's tables, and the keys, offsets and sizes that follow from it.

    `features` has the number of each feature's table, and `in_cache` says which tables the cache
    serves.
    """

    def __init__(
        self,
        tables: Sequence[AnyTable],
        features: Sequence[int],
        pooling: Pooling,
        seed: int,
        in_cache: Callable[[AnyTable], bool],
    ) -> None:
        kinds = [BucketKind.of(table) for table in tables]
        order = sorted(range(len(tables)), key=kinds.__getitem__)
        self.pooling = pooling
        self.tables = _lay_out(tables, order, seed, in_cache)
        self.buckets = _buckets(self.tables, kinds)
        # For each of the user's tables, its position in `self.tables`.
        self.position: list[int] = np.argsort(order).tolist()
        self.feature_tables = np.array([self.position[number] for number in features])
        self.feature_dims = np.array([tables[number].dim for number in features])

        self.rows = sum(table.rows for table in tables)
        self.cached_rows = sum(table.rows for table in self.tables if table.cached)
        # Keys below this belong to tables that are not frozen.
        self.trained_rows = sum(table.rows for table in tables if not table.frozen)
        self.no_key = self.rows  # Stands for no row, and sorts after every row.
        self.key_dtype = torch.int32 if self.rows < 2**31 - 1 else torch.int64
        self.max_dim = max(table.dim for table in tables)
        # Every dim and every offset is a multiple of this many elements.
        self.vector = 4 if all(table.dim % 4 == 0 for table in tables) else 1

    def numbered(self, number: int) -> TableLayout:
        """The table at this position in the user's list."""
        return self.tables[self.position[number]]

    def elements(self, tier: tl.constexpr, trained_only: bool = False) -> int:
        """The number of weights whose home is `tier`."""
        limit = self.trained_rows if trained_only else self.rows
        tables = [t for t in self.tables if t.tier == tier.value and t.first_key < limit]
        return sum(table.rows * table.dim for table in tables)

    def split(self, keys: torch.Tensor) -> list[tuple[TableLayout, slice]]:
        """Each table, with its stretch of sorted `keys`."""
        edges = keys.new_tensor([table.first_key for table in self.tables] + [self.no_key])
        ends = itertools.pairwise(torch.searchsorted(keys, edges).tolist())
        return [(table, slice(*pair)) for table, pair in zip(self.tables, ends, strict=True)]


def _lay_out(
    tables: Sequence[AnyTable],
    order: Sequence[int],
    seed: int,
    in_cache: Callable[[AnyTable], bool],
) -> list[TableLayout]:
    """Put the tables end to end: in the keys, in each tier's buffer and in the cache's index."""
    laid_out = []
    keys = entries = 0
    elements: Counter[int] = Counter()
    for number in order:
        table = tables[number]
        tier = DEVICE.value if table.placement == "hbm" else HOST.value
        cached = in_cache(table)
        laid_out.append(
            TableLayout(
                first_key=keys,
                rows=table.rows,
                dim=table.dim,
                offset=elements[tier],
                tier=tier,
                first_entry=entries if cached else NOT_CACHED,
                seed=zlib.crc32(f"{seed}/{table.name}".encode()),
                number=number,
            )
        )
        keys += table.rows
        entries += table.rows if cached else 0
        elements[tier] += table.rows * table.dim
    return laid_out


def _buckets(tables: Sequence[TableLayout], kinds: Sequence[BucketKind]) -> list[Bucket]:
    buckets = []
    first = 0
    for kind, members in itertools.groupby(kinds[table.number] for table in tables):
        positions = range(first, first + len(list(members)))
        buckets.append(Bucket(kind.width, kind.frozen, positions, tables[first].first_key))
        first = positions.stop
    return buckets
