"""What `TableBatchedEmbedding` allocates beside its rows. Tests hold this to the module itself."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planners.model.popularity import Array
from planners.spec import TableSpec
from sharded_tbe.sizing import (
    INDEX_ENTRY_BYTES,
    MAX_STAGING_SLOTS,
    PAGE_BYTES,
    ROWS_PER_STAGING_SLOT,
    SLOT_BOOKKEEPING_BYTES,
    STATE_BYTES,
    keymap_bytes,
    sighting_counters,
)

# Ids and offsets are planned as int64, the lengths that ranks exchange as int32, and the weights
# of ids, outputs and gradients as fp32.
ID_BYTES = 8
OFFSET_BYTES = 8
LENGTH_BYTES = 4
ID_WEIGHT_BYTES = 4
OUTPUT_BYTES = 4

# A key numbers a row among all the rows of its module. It is an int32 if they are few enough.
_INT32_KEY_ROWS = 2**31 - 1
# While a step ranks the slots to find victims, each slot takes this much more.
_SLOT_RANKING_BYTES = 1

# An id in flight is also held sorted, with its position, its gradient's and its work.
_IN_FLIGHT_BYTES = 4 + 4 + 8
# Sorting one batch takes this much more for each id, and on CUDA a graph keeps that memory.
_SORT_BYTES, _SORT_KEYS = 28, 3
# A sweep lists each id of its batches with its key, a priority and a flag.
_LISTED_BYTES = 2
# For each row that a sweep may move it picks and orders a miss and a victim, and then lists a slot
# and three keys. The last lists are alive for two sweeps at once.
_PAIR_BYTES, _MOVE_BYTES, _MOVE_KEYS, _LIVE_SWEEPS = 16, 4, 3, 2
# A key map keeps what it takes to undo a batch in flight: for each id of its module a row, notes on
# it, and a replacement. Admission adds a counter's place, and its values before and after.
_KEYMAP_IN_FLIGHT_BYTES, _SIGHTING_BYTES = 8 + 16 + 40, 24
# To place a batch it has a copy of the ids, their ranks, and a hash table of the new ones.
# On CUDA each batch in flight keeps its own.
_PLACING_BYTES = 8 + 4 + 16
# The backward pass keeps one partial sum of gradients for this many ids.
_IDS_PER_PARTIAL_SUM = 64


class ModuleWidths(NamedTuple):
    """The most that tables which may share a module can widen each other's buffers."""

    dim: int
    key_bytes: int
    keymap_bytes: int  # For each id in flight, and 0 without a dynamic table.

    @classmethod
    def of(cls, tables: Sequence[TableSpec]) -> "ModuleWidths":
        rows = sum(table.rows for table in tables)
        return cls(
            dim=max(table.dim for table in tables),
            key_bytes=4 if rows < _INT32_KEY_ROWS else 8,
            keymap_bytes=(_KEYMAP_IN_FLIGHT_BYTES + _PLACING_BYTES)
            * any(table.dynamic for table in tables)
            + _SIGHTING_BYTES * any(table.admit_after > 1 for table in tables),
        )


def element_bytes(table: TableSpec) -> int:
    """One weight, with its per-weight optimizer state."""
    return table.weight_bytes + STATE_BYTES * table.element_states


def cache_slots(fraction: float, rows: Array) -> Array:
    """The slots that `cached` shards add. Rounding first keeps 0.07 * 100 from becoming 8."""
    return np.ceil(np.round(fraction * rows, 6))


def staging_slots(rows: Array) -> Array:
    """The slots that a module adds for `rows` rows of `uvm` tables."""
    return np.minimum(np.ceil(rows / ROWS_PER_STAGING_SLOT), MAX_STAGING_SLOTS)


def slot_bytes(table: TableSpec, dim: int, widths: ModuleWidths) -> int:
    """One slot of a cache whose widest shard is `dim` columns of `table`."""
    bookkeeping = widths.key_bytes + SLOT_BOOKKEEPING_BYTES + _SLOT_RANKING_BYTES
    return dim * element_bytes(table) + bookkeeping


def index_bytes(table: TableSpec, rows: Array, dim: int) -> Array:
    """The cache's index for host shards: an entry per row, and per page of the widest buffer."""
    widest_element = STATE_BYTES if table.element_states else table.weight_bytes
    pages_per_row = dim * widest_element / PAGE_BYTES
    return (rows + np.floor(rows * pages_per_row) + 1) * INDEX_ENTRY_BYTES


def shard_keymap_bytes(table: TableSpec, rows: float) -> int:
    """The key map of a dynamic table's shard, which gets its rows' share of stated counters."""
    stated = table.admission_counters and math.ceil(table.admission_counters * rows / table.rows)
    return keymap_bytes(int(rows), sighting_counters(int(rows), table.admit_after, stated))


def input_id_bytes(table: TableSpec) -> int:
    """One id as ranks exchange it, with its weight if it has one."""
    return ID_BYTES + (ID_WEIGHT_BYTES if table.weighted else 0)


def in_flight_bytes(table: TableSpec, ids: Array, bags: int, widths: ModuleWidths) -> Array:
    """One batch, from its prefetch to its backward pass."""
    per_id = input_id_bytes(table) + _IN_FLIGHT_BYTES + widths.key_bytes
    return ids * (per_id + widths.keymap_bytes) + OFFSET_BYTES * bags


def move_bytes(widths: ModuleWidths) -> int:
    """For each row that one sweep may move."""
    return _PAIR_BYTES + _LIVE_SWEEPS * (_MOVE_BYTES + _MOVE_KEYS * widths.key_bytes)


def scratch_bytes(ids: Array, widths: ModuleWidths, batches_per_sweep: int) -> Array:
    """What a step uses to sort its ids, to fetch their rows, and to sum their gradients.

    A table in HBM pays for the fetching too, as it may share its module with one that is not.
    """
    padded_dim = 2 ** math.ceil(math.log2(widths.dim))
    partial_sums = OUTPUT_BYTES * padded_dim / _IDS_PER_PARTIAL_SUM
    sorting = _SORT_BYTES + _SORT_KEYS * widths.key_bytes
    fetching = batches_per_sweep * (_LISTED_BYTES + widths.key_bytes) + move_bytes(widths)
    return ids * (sorting + partial_sums + fetching)


def accumulation_bytes(window_rows: Array, batch_rows: Array, widths: ModuleWidths) -> Array:
    """The summed gradients of a window's rows, which exist twice while a batch is merged in."""
    return (2 * window_rows + batch_rows) * (OUTPUT_BYTES * widths.dim + _SORT_BYTES)
