"""The tensors of a module's key map, as the kernels see them. `storage/` allocates them.

Each row has an id and two scores. The index is a chained hash table: an id's hash picks one of
the table's heads, and `links` leads from row to row. The order within a chain affects no result.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import load
from sharded_tbe.kernels.keymap.rules import UNUSED
from sharded_tbe.kernels.launch import Aligned, Ptr, Tile
from sharded_tbe.kernels.layout import Layout
from sharded_tbe.kernels.lowering import Bound
from sharded_tbe.kernels.tiles import shared_grid
from sharded_tbe.sizing import HEADS_PER_ROW, MAX_CLOCK
from sharded_tbe.tables import AnyTable, DynamicTable

NO_ROW = tl.constexpr(-1)
HEADS = tl.constexpr(HEADS_PER_ROW)
# The columns of a table's counts. OCCUPIED is a level, and the others are events.
OCCUPIED, INSERTS, EVICTIONS, EXPIRATIONS, NOT_ADMITTED, NO_ROOM, COUNT_COLUMNS = (
    tl.constexpr(column) for column in range(7)
)
# The search for a table's victims has a program for this many rows, up to the maximum.
_ROWS_PER_PROGRAM, MOST_SEARCH_PROGRAMS = 8192, tl.constexpr(256)
_MOST_ENTRY_PROGRAMS = 4096


class MapLayout(NamedTuple):
    """One table's part of the key map. Kernels read these as the lines of an int64 array."""

    capacity: int = 0  # A static table has none.
    first_row: int = 0
    counters: int = 0  # Of sightings.
    first_counter: int = 0
    admit_after: int = 1
    lifetime: int = MAX_CLOCK  # The batches after which an unused row has expired.
    by_uses: int = 0  # Whether it evicts by LFU.
    programs: int = 0  # Of the search for victims.
    first_program: int = 0


MAP_FIELDS = tl.constexpr(len(MapLayout._fields))
CAPACITY, FIRST_ROW, COUNTERS, FIRST_COUNTER, ADMIT_AFTER = (
    tl.constexpr(MapLayout._fields.index(name))
    for name in ("capacity", "first_row", "counters", "first_counter", "admit_after")
)
LIFETIME, BY_USES, PROGRAMS, FIRST_PROGRAM = (
    tl.constexpr(MapLayout._fields.index(name))
    for name in ("lifetime", "by_uses", "programs", "first_program")
)


class KeyMapViews(NamedTuple):
    """All that one table's key map remembers. The index follows from it."""

    ids: torch.Tensor  # The id of each row, or -1.
    last_used: torch.Tensor  # The clock after the last training batch that had the row.
    uses: torch.Tensor  # The training batches that had the row.
    sightings: torch.Tensor  # The counters of ids that wait for admission.
    clock: torch.Tensor  # One element: the training batches so far.


class MapArgs(NamedTuple):
    """What kernels get of `MapBuffers`. Tables are numbered by their position in the `Layout`."""

    tables: Aligned  # A line for each `MapLayout`.
    ids: Aligned
    last_used: Aligned
    uses: Aligned  # Zero also marks a row that is leaving the index.
    links: Aligned  # The next row of each row's chain.
    heads: Aligned
    sightings: Aligned  # None if every table admits ids at first sight.
    # While a table is `training`, its clock is its entry of `clocks` plus the batches that have
    # elapsed since. The host counts those, and passes them to each kernel.
    clocks: Aligned
    training: Aligned
    scales: Aligned  # Of the first weights.
    program_tables: Aligned  # The table of each program of the search for victims.


class Entries(NamedTuple):
    """What some rows are to hold. Only the first `length` count, and none whose row is NO_ROW."""

    tables: Ptr
    rows: Ptr
    ids: Ptr
    last_used: Ptr
    uses: Ptr
    length: Ptr  # One element.

    def by_table(self) -> list[tuple[int, Entries]]:
        """The entries that count, for each table that has any. This waits for the device."""
        counted = (self.rows[: int(self.length)] != NO_ROW.value).nonzero().flatten()
        tables = self.tables[counted]
        chosen = [(table, counted[tables == table]) for table in tables.unique().tolist()]
        return [
            (table, entries_of(table, *(field[lines] for field in self[1:-1])))
            for table, lines in chosen
        ]


def entries_of(
    table: int,
    rows: torch.Tensor,
    ids: torch.Tensor | int,
    last_used: torch.Tensor | int,
    uses: torch.Tensor | int,
) -> Entries:
    """Entries for rows of one table. A number stands for all of them."""

    def column(values: torch.Tensor | int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.as_tensor(values, device=rows.device).to(dtype).expand(len(rows)).contiguous()

    return Entries(
        tables=column(table),
        rows=column(rows),
        ids=column(ids, torch.int64),
        last_used=column(last_used),
        uses=column(uses),
        length=rows.new_tensor([len(rows)], dtype=torch.int32),
    )


def lay_out_map(tables: Sequence[AnyTable], layout: Layout, accumulate: int) -> list[MapLayout]:
    """Put the dynamic tables' rows, counters and programs end to end, in the order of `layout`."""
    lines = []
    rows = counters = programs = 0
    for table in (tables[place.number] for place in layout.tables):
        line = MapLayout()
        if isinstance(table, DynamicTable):
            line = MapLayout(
                capacity=table.capacity,
                first_row=rows,
                counters=table.sighting_counters,
                first_counter=counters,
                admit_after=table.admit_after,
                lifetime=min((table.expire_after or MAX_CLOCK) * accumulate, MAX_CLOCK),
                by_uses=int(table.evict == "lfu"),
                programs=shared_grid(table.capacity, _ROWS_PER_PROGRAM, MOST_SEARCH_PROGRAMS.value),
                first_program=programs,
            )
        lines.append(line)
        rows += line.capacity
        counters += line.counters
        programs += line.programs
    return lines


class MapBuffers:
    """The key map of all dynamic tables of a module. Every operation on it takes this first."""

    def __init__(
        self,
        tables: Sequence[AnyTable],
        layout: Layout,
        accumulate: int,
        zeros: Callable[[int, torch.dtype], torch.Tensor],
        checked: bool,
    ) -> None:
        self.layout = layout
        self.checked = checked
        self.lines = lay_out_map(tables, layout, accumulate)
        self.dynamic = [position for position, line in enumerate(self.lines) if line.capacity]
        rows = sum(line.capacity for line in self.lines)
        counters = sum(line.counters for line in self.lines)
        ids = zeros(rows, torch.int64).fill_(NO_ROW.value)
        self.device = ids.device
        scales = [getattr(tables[place.number], "init_scale", 0) for place in layout.tables]
        program_tables = [n for n, line in enumerate(self.lines) for _ in range(line.programs)]
        self.tensors = MapArgs(
            tables=ids.new_tensor(self.lines),
            ids=ids,
            last_used=zeros(rows, torch.int32).fill_(UNUSED.value),
            uses=zeros(rows, torch.int32),
            links=zeros(rows, torch.int32),
            heads=zeros(HEADS_PER_ROW * rows, torch.int32),
            sightings=zeros(counters, torch.int64) if counters else None,
            clocks=zeros(len(tables), torch.int64),
            training=zeros(len(tables), torch.int64),
            scales=ids.new_tensor(scales, dtype=torch.float32),
            program_tables=ids.new_tensor(program_tables, dtype=torch.int32),
        )
        self.args = Bound(self.tensors)
        self.search_programs = len(program_tables)
        self.max_dim = max(layout.tables[position].dim for position in self.dynamic)

    def with_clocks(self, clocks: torch.Tensor) -> MapBuffers:
        """The same map, for operations that are to go by other clocks."""
        other = copy.copy(self)
        other.tensors = self.tensors._replace(clocks=clocks)
        other.args = Bound(other.tensors)
        return other

    def views(self, table: int) -> KeyMapViews:
        line, tensors = self.lines[table], self.tensors
        rows = slice(line.first_row, line.first_row + line.capacity)
        sightings = tensors.ids.new_empty(0)
        if line.counters:
            sightings = tensors.sightings[line.first_counter : line.first_counter + line.counters]
        clock = tensors.clocks[table : table + 1]
        return KeyMapViews(
            tensors.ids[rows], tensors.last_used[rows], tensors.uses[rows], sightings, clock
        )

    def chains(self, table: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A table's heads and links."""
        line = self.lines[table]
        first, stop = line.first_row, line.first_row + line.capacity
        heads = self.tensors.heads[HEADS_PER_ROW * first : HEADS_PER_ROW * stop]
        return heads, self.tensors.links[first:stop]

    def clock(self, table: int, elapsed: int) -> torch.Tensor:
        return self.tensors.clocks[table] + elapsed * self.tensors.training[table]


def entry_programs(entries: Entries, block: int) -> int:
    """Programs that take turns at blocks of `entries`, whose length only the device knows."""
    return shared_grid(entries.rows.numel(), block, _MOST_ENTRY_PROGRAMS)


@triton.jit
def map_field(keymap: MapArgs, table: Tile, FIELD: tl.constexpr) -> Tile:
    return load(keymap.tables, table * MAP_FIELDS + FIELD)


@triton.jit
def clock_of(keymap: MapArgs, table: Tile, elapsed: Tile) -> Tile:
    return load(keymap.clocks, table) + elapsed * load(keymap.training, table)
