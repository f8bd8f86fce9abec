"""The lists of work that `runs.py` writes and that the Triton backward pass reads.

A *run* is the stretch of sorted ids that use one row. A short run is one item of work. A longer
one is cut into *pieces* of at most CHUNK uses, and one of several pieces is also listed as *long*.

Each bucket keeps its items within its own stretch of the sorted ids: short runs from the front, and
pieces from the back. The order of a list varies from call to call, and no result depends on it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.launch import Ptr, Tile
from sharded_tbe.kernels.tiles import CHUNK

# A bucket's counters: the ends of its stretch of the sorted ids, and the lengths of its lists.
LOW, HIGH, SHORT_RUNS, PIECES, LONG_RUNS, COUNTERS = (tl.constexpr(i) for i in range(6))
# The kinds of item.
WHOLE_RUN, FIRST_CHUNK, LATER_CHUNK = (tl.constexpr(i) for i in range(3))

# An item is two int32: its start, and a word with its table, its kind and its uses, high to low.
_USES_BITS, _KIND_BITS = tl.constexpr(8), tl.constexpr(2)
_USES_MASK = tl.constexpr((1 << _USES_BITS.value) - 1)
_KIND_MASK = tl.constexpr((1 << _KIND_BITS.value) - 1)
_WORDS, _LONG_RUN_WORDS = tl.constexpr(2), tl.constexpr(3)
assert CHUNK.value <= _USES_MASK.value


class WorkLists(NamedTuple):
    """The lists of all buckets."""

    counters: Ptr
    items: Ptr
    long_runs: Ptr


class Item(NamedTuple):
    """Uses of one row that are summed together. Its fields may be scalars or blocks."""

    start: Tile  # The position of its first use among the sorted ids.
    table: Tile
    kind: Tile
    uses: Tile


class LongRun(NamedTuple):
    """A run of several pieces."""

    start: Tile
    table: Tile
    uses: Tile


def allocate_work(ids: int, buckets: int, device: torch.device) -> WorkLists:
    counters = torch.empty(buckets * COUNTERS.value, dtype=torch.int32, device=device)
    most_long_runs = ids // CHUNK.value + 1
    return WorkLists(
        counters,
        items=counters.new_empty(_WORDS.value * ids),
        long_runs=counters.new_empty(_LONG_RUN_WORDS.value * most_long_runs),
    )


@triton.jit
def counter(work: WorkLists, bucket: Tile, WHICH: tl.constexpr) -> Tile:
    return load(work.counters, bucket * COUNTERS + WHICH)


@triton.jit
def store_item(work: WorkLists, position: Tile, item: Item, live: Tile) -> None:
    packed = (item.table << _KIND_BITS | item.kind) << _USES_BITS | item.uses
    first = position.to(tl.int64) * _WORDS
    store(work.items, first, item.start, live)
    store(work.items, first + 1, packed, live)


@triton.jit
def load_item(work: WorkLists, position: Tile, live: Tile) -> Item:
    """The items at these positions. One that is not `live` has no uses."""
    start = load(work.items, position * _WORDS, live)
    packed = load(work.items, position * _WORDS + 1, live)
    return Item(
        start=start,
        table=packed >> (_KIND_BITS + _USES_BITS),
        kind=packed >> _USES_BITS & _KIND_MASK,
        uses=packed & _USES_MASK,
    )


@triton.jit
def store_long_run(work: WorkLists, position: Tile, run: LongRun, live: Tile) -> None:
    for i in tl.static_range(_LONG_RUN_WORDS):
        store(work.long_runs, position * _LONG_RUN_WORDS + i, run[i], live)


@triton.jit
def load_long_run(work: WorkLists, position: Tile) -> LongRun:
    first = position * _LONG_RUN_WORDS
    return LongRun(
        load(work.long_runs, first),
        load(work.long_runs, first + 1),
        load(work.long_runs, first + 2),
    )
