"""The cache's bookkeeping, and the helpers with which its operations read and count.

A row without a slot has a negative entry in the index, which holds its *history*: its score, and
the last sweep in which it *bypassed* the cache, if any. A row has if a batch asked for it and it
got no slot, so that the batch may still be using it in host memory.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import add
from sharded_tbe.kernels.buffers import BufferArgs, Buffers
from sharded_tbe.kernels.launch import Aligned, Tile
from sharded_tbe.kernels.layout import DIM, FIRST_ENTRY, FIRST_KEY, OFFSET
from sharded_tbe.kernels.portable import for_torch, for_triton
from sharded_tbe.kernels.rows import table_field

NO_HISTORY = -1  # The entry of a row with score 0 that has not bypassed the cache.
_SCORE_BITS = tl.constexpr(6)
_SCORE_MASK = tl.constexpr((1 << _SCORE_BITS.value) - 1)
# Sweeps are numbered from 1 to this, over and over. A row whose history has the number of the
# current sweep by coincidence only bypasses the cache once more.
SWEEP_NUMBERS = 2 ** (31 - _SCORE_BITS.value) - 1
# The columns of `Slots.counters`.
REQUESTED, UNIQUE, MISSES, ADMITTED, EVICTIONS, WRITE_BACKS, COUNTER_COLUMNS = (
    tl.constexpr(column) for column in range(7)
)
# The elements of `Slots.batch_pins`: the bits of the batches that are being admitted, and the bits
# of all batches that have their rows, those included.
OWN_PIN, LIVE_PINS = (tl.constexpr(element) for element in range(2))
_NO_TABLE = tl.constexpr(2**30)


class Slots(NamedTuple):
    """What decides which rows are in the cache. `CacheIndex` says which are."""

    scores: Aligned  # See `policies.py`.
    pins: Aligned  # For each slot, a bit for each batch in flight that uses it.
    batch_pins: Aligned  # Two elements. They are on the device so that a CUDA graph can read them.
    clock: Aligned  # One element: the misses so far, modulo 2**32.
    page_clocks: Aligned  # For each page of host memory, the clock at its last miss.
    page_bits: int  # A page holds 2**page_bits elements.
    counters: Aligned  # The statistics, with a line for each table. They decide nothing.


def _history(score: Tile, bypassed: Tile) -> Tile:
    """The entry of a row that has no slot. `bypassed` is the number of a sweep, or 0."""
    return ~((tl.zeros_like(score) + bypassed) << _SCORE_BITS | score)


def _score_in(entry: Tile) -> Tile:
    return ~entry & _SCORE_MASK


def _bypassed_in(entry: Tile) -> Tile:
    return ~entry >> _SCORE_BITS


history, history_triton = for_torch(_history), for_triton(_history)
score_in, score_in_triton = for_torch(_score_in), for_triton(_score_in)
bypassed_in, bypassed_in_triton = for_torch(_bypassed_in), for_triton(_bypassed_in)


class Entries(NamedTuple):
    """Where some keys stand in the cache's index."""

    table: Tile
    entry: Tile
    cached: Tile  # Whether the cache serves the key. Only then does `entry` have a meaning.


def entries_torch(buffers: Buffers, keys: torch.Tensor) -> Entries:
    first_keys = buffers.tables[:, FIRST_KEY.value].contiguous()
    table = torch.searchsorted(first_keys, keys.long(), right=True) - 1
    first_entry = buffers.tables[table, FIRST_ENTRY.value]
    cached = (first_entry >= 0) & (keys != buffers.layout.no_key)
    return Entries(table, first_entry + keys - first_keys[table], cached)


def pages_torch(buffers: Buffers, slots: Slots, keys: torch.Tensor) -> torch.Tensor:
    """Each key's page of host memory. That of `no_key` is arbitrary.

    This runs over all slots at every step, so it makes few temporaries.
    """
    first_keys, dims, offsets = buffers.tables.T[[FIRST_KEY.value, DIM.value, OFFSET.value]]
    table = torch.bucketize(keys, first_keys[1:].to(keys.dtype), right=True, out_int32=True)
    elements = (offsets - first_keys * dims).index_select(0, table)
    elements.addcmul_(keys, dims.index_select(0, table))
    return elements.bitwise_right_shift_(slots.page_bits)


def count_torch(slots: Slots, column: tl.constexpr, tables: torch.Tensor) -> None:
    slots.counters[:, column.value] += torch.bincount(tables, minlength=len(slots.counters))


@triton.jit
def entries_of(buffers: BufferArgs, table: Tile, key: Tile, live: Tile) -> Entries:
    first_entry = table_field(buffers, table, FIRST_ENTRY)
    entry = first_entry + key - table_field(buffers, table, FIRST_KEY)
    return Entries(table, entry, live & (key != buffers.no_key) & (first_entry >= 0))


@triton.jit
def page_of(buffers: BufferArgs, slots: Slots, table: Tile, key: Tile) -> Tile:
    row = key - table_field(buffers, table, FIRST_KEY)
    first = table_field(buffers, table, OFFSET) + row * table_field(buffers, table, DIM)
    return first >> slots.page_bits


@triton.jit
def count(slots: Slots, table: Tile, any_flag: Tile, flags: Tile, FIRST: tl.constexpr) -> None:
    """Count the lanes in which each of a tuple of `flags` is set, in the columns from FIRST on.

    No flag is set outside `any_flag`. A block seldom spans many tables, so this goes table by
    table, with one atomic add for each counter.
    """
    tables = tl.where(any_flag, table, _NO_TABLE)
    current = tl.min(tables)
    while current < _NO_TABLE:
        for i in tl.static_range(len(flags)):
            lanes = tl.sum((flags[i] & (tables == current)).to(tl.int32))
            column = current * COUNTER_COLUMNS + FIRST + i
            add(slots.counters, column, lanes.to(tl.int64), lanes > 0)
        current = tl.min(tl.where(tables > current, tables, _NO_TABLE))
