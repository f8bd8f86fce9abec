"""The ways to cut a table into shards, and the ranks that each way can use."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from planners.hardware import Hardware
from planners.model.misses import Array
from planners.spec import SHARDINGS, Constraint, Sharding, TableSpec

_SEQUENCE = ("table_wise", "row_wise", "column_wise", "data_parallel")
_BY_COLUMN = ("column_wise", "table_column_wise", "grid_shard")
MIN_GRID_COLUMNS = 128  # TorchRec's own limit


@dataclass(frozen=True)
class Layout:
    """A table cut into `columns` blocks of columns, each of them over `span` adjacent ranks."""

    sharding: Sharding
    span: int
    columns: int

    @property
    def replicated(self) -> bool:
        return self.sharding == "data_parallel"

    def rows(self, total: int) -> Array:
        """The rows of each shard. As in TorchRec, the last ones may be short or empty."""
        block = -(-total // self.span)
        rows = np.clip(total - block * np.arange(self.span), 0, block)
        return np.tile(np.where(self.replicated, total, rows), self.columns).astype(float)

    def pool(self, hardware: Hardware) -> int:
        """How many adjacent spans the column blocks must stay within."""
        one_host = self.sharding == "table_column_wise"
        return hardware.local if one_host else hardware.ranks // self.span

    def ranks(self, spans: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(span * self.span + i for span in spans for i in range(self.span))

    def sites(self, hardware: Hardware) -> Iterator[tuple[int, ...]]:
        """Every set of ranks that can hold the shards."""
        pool = self.pool(hardware)
        for first in range(0, hardware.ranks // self.span, pool):
            yield from map(
                self.ranks, itertools.combinations(range(first, first + pool), self.columns)
            )

    def accepts(self, ranks: tuple[int, ...], hardware: Hardware) -> bool:
        spans = tuple(rank // self.span for rank in ranks[:: self.span])
        return (
            len(spans) == self.columns
            and ranks == self.ranks(spans)
            and len({span // self.pool(hardware) for span in spans}) == 1
            and (self.sharding != "grid_shard" or len(set(spans)) == len(spans))
        )


def layouts(table: TableSpec, pin: Constraint, hardware: Hardware) -> list[Layout]:
    """The layouts that `pin` allows. Of several that cut the table alike, the simplest."""
    if pin.ranks and not all(0 <= rank < hardware.ranks for rank in pin.ranks):
        raise ValueError(
            f"table {table.name!r} is pinned to ranks {list(pin.ranks)}, but the ranks are "
            f"0 to {hardware.ranks - 1}"
        )
    found: dict[tuple[int, int, bool], Layout] = {}
    for sharding in SHARDINGS:
        if sharding not in pin.shardings or not (table.pooled or sharding in _SEQUENCE):
            continue
        if sharding == "data_parallel" and "hbm" not in pin.placements:
            continue
        whole_host = sharding in ("table_row_wise", "grid_shard")
        everywhere = sharding in ("row_wise", "data_parallel")
        span = hardware.ranks if everywhere else hardware.local if whole_host else 1
        for columns in _column_counts(table, pin, Layout(sharding, span, 1), hardware):
            layout = Layout(sharding, span, columns)
            if pin.ranks is None or layout.accepts(pin.ranks, hardware):
                found.setdefault((span, columns, layout.replicated and span > 1), layout)
    if not found:
        kind = "table" if table.pooled else "sequence table"
        stated = pin.model_dump(
            mode="json", exclude_defaults=True, include=set(Constraint.model_fields)
        )
        raise ValueError(
            f"{kind} {table.name!r} of dim {table.dim} cannot be laid out as pinned ({stated}) on "
            f"{hardware.ranks} ranks, {hardware.local} a host. table_wise takes one rank, row_wise "
            "all, table_row_wise and grid_shard whole hosts; data_parallel takes all, in hbm; "
            f"column shards are equal multiples of 4, and at least {MIN_GRID_COLUMNS} in a grid"
        )
    return list(found.values())


def _column_counts(
    table: TableSpec, pin: Constraint, whole: Layout, hardware: Hardware
) -> list[int]:
    if whole.sharding not in _BY_COLUMN:
        return [1]
    floor = MIN_GRID_COLUMNS if whole.sharding == "grid_shard" else 1
    if pin.ranks:
        counts = [max(1, len(pin.ranks) // whole.span)]
    else:
        most = max(1, min(whole.pool(hardware), table.dim // pin.min_columns))
        counts = [n for n in range(1, most + 1) if n <= 4 or n & (n - 1) == 0]
    return [n for n in counts if (n == 1 or table.dim % (4 * n) == 0) and table.dim >= n * floor]
