"""The cache's bookkeeping: which rows miss, which slots are worth least, and who gets which.

Nothing here moves a row. A row with no slot has the index entry `-1 - (uses << 1 | stranded)`:
`uses` counts the batches that asked for it, and `stranded` says that one of them got no slot for
it, and so may still be using it in host memory.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import add, load, store
from sharded_tbe.kernels.launch import Aligned, Kernel, Long, Ptr, Tile, cdiv
from sharded_tbe.kernels.layout import ENTRY, KEY, PLACE
from sharded_tbe.kernels.rows import PENDING, Store, table_of
from sharded_tbe.kernels.selection import NEVER, Pairs
from sharded_tbe.kernels.tiles import IDS_BLOCK

MOST_USES = tl.constexpr(61)
MOST_AGE = tl.constexpr(32000)
# Columns of the counters, which have a line for each table.
REQUESTED, UNIQUE, MISSES, ADMITTED, EVICTIONS, WRITE_BACKS, COLUMNS = (
    tl.constexpr(i) for i in range(7)
)
_DOUBLINGS = tl.constexpr(8)  # of a row's uses within a batch that raise its claim to a slot


class Slots(NamedTuple):
    keys: torch.Tensor  # the row in each slot, or `no_key`
    scores: torch.Tensor  # LFU: batches that used it, halved now and then; LRU: its age
    pins: torch.Tensor  # a bit for each batch in flight that uses it
    counters: torch.Tensor


class Turn(NamedTuple):
    """The cache's settings for one batch."""

    pin: int  # this batch's bit
    live: int  # the bits of all batches in flight, this one too
    halve: int  # 1 to halve the use counts
    lru: int


class Moves(NamedTuple):
    """For each pair of a miss and a slot, the key to move, or `no_key`.

    Misses and victims are both in address order, in which host memory is fastest.
    """

    slots: torch.Tensor
    out: torch.Tensor  # the slot's dirty row
    early: torch.Tensor  # the new row, if no batch in flight can be using it
    late: torch.Tensor  # the new row otherwise; it moves between two kernels of the model's stream


def entries_of(rows: Store, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The table of each key, and its position in the index or -1."""
    places = rows.bound.value[0]
    tables = torch.searchsorted(places[:, KEY.value].contiguous(), keys.long(), right=True) - 1
    first = places[tables, ENTRY.value]
    cached = (first >= 0) & (keys != rows.layout.no_key)
    return tables, (first + keys - places[tables, KEY.value]).where(cached, -1)


def _count(slots: Slots, column: tl.constexpr, tables: torch.Tensor) -> None:
    slots.counters[:, column.value] += torch.bincount(tables, minlength=len(slots.counters))


def touch_torch(
    rows: Store, slots: Slots, keys: torch.Tensor, turn: Turn
) -> tuple[torch.Tensor, torch.Tensor]:
    """Pin and score the hits and count the misses. Returns each sorted id's rank as a miss (the
    most used is lowest), and whether it was stranded before."""
    assert rows.index is not None
    distinct, uses = keys.unique_consecutive(return_counts=True)
    tables, entries = entries_of(rows, distinct)
    cached = entries >= 0
    heads, uses = (uses.cumsum(0) - uses)[cached], uses[cached]
    tables, entries = tables[cached], entries[cached]
    found = rows.index[entries]
    miss = found < 0
    hits = found[~miss] % PENDING.value
    slots.pins[hits] |= turn.pin
    slots.scores[hits] = 0 if turn.lru else (slots.scores[hits] + 1).clamp(max=MOST_USES.value)
    history = ~found[miss]
    batches = ((history >> 1) + 1).clamp(max=MOST_USES.value) * (1 - turn.lru)
    rows.index[entries[miss]] = ~(batches << 1 | 1)
    claim = batches + (uses[miss, None] >= 2 << torch.arange(_DOUBLINGS.value)).sum(1)
    ranks = torch.full_like(keys, NEVER.value, dtype=torch.int8)
    stranded = torch.zeros_like(ranks)
    ranks[heads[miss]] = (NEVER.value - 1 - claim).clamp(min=0).to(torch.int8)
    stranded[heads[miss]] = (history & 1).to(torch.int8)
    slots.counters[:, REQUESTED.value].index_add_(0, tables, uses)
    _count(slots, UNIQUE, tables)
    _count(slots, MISSES, tables[miss])
    return ranks, stranded


def survey_torch(rows: Store, slots: Slots, turn: Turn) -> torch.Tensor:
    """Drop the pins of finished batches, age the scores, and rank each slot as a victim."""
    assert rows.index is not None
    slots.pins.bitwise_and_(turn.live)
    if turn.halve:
        slots.scores.bitwise_right_shift_(1)
        history = ~rows.index
        rows.index.copy_(rows.index.where(rows.index >= 0, ~(history >> 2 << 1 | history & 1)))
    if turn.lru:  # Four ranks to each doubling of age, read off its float's bits.
        ages = slots.scores.add_(1).clamp_(max=MOST_AGE.value)
        ranks = NEVER.value - 1 - ((ages.float().view(torch.int32) >> 21) - 508)
    else:
        ranks = slots.scores + 1
    ranks = ranks.to(torch.int8).masked_fill_(slots.keys == rows.layout.no_key, 0)
    return ranks.masked_fill_(slots.pins != 0, NEVER.value)


def assign_torch(
    rows: Store, slots: Slots, keys: torch.Tensor, stranded: torch.Tensor, pairs: Pairs, turn: Turn
) -> Moves:
    """Give each picked miss its slot, and list the rows that have to move."""
    assert rows.index is not None
    assert rows.dirty is not None
    no_key, slot = rows.layout.no_key, pairs.right[slots.keys[pairs.right].argsort(stable=True)]
    new, old, late = keys[pairs.left], slots.keys[slot], stranded[pairs.left] != 0
    full, dirty = old != no_key, rows.dirty[slot] != 0
    old_tables, old_entries = entries_of(rows, old)
    new_tables, new_entries = entries_of(rows, new)
    rows.index[old_entries[full]] = ~(slots.scores[slot[full]].int() * (1 - turn.lru) << 1)
    slots.scores[slot] = (~rows.index[new_entries] >> 1).short()
    rows.index[new_entries] = slot + late.int() * PENDING.value
    slots.keys[slot] = new
    slots.pins[slot] = torch.where(late, turn.live, turn.pin).int()
    rows.dirty[slot] = 0
    _count(slots, ADMITTED, new_tables)
    _count(slots, EVICTIONS, old_tables[full])
    _count(slots, WRITE_BACKS, old_tables[dirty])
    return Moves(slot, old.where(dirty, no_key), new.where(~late, no_key), new.where(late, no_key))


def touch_triton(
    rows: Store, slots: Slots, keys: torch.Tensor, turn: Turn
) -> tuple[torch.Tensor, torch.Tensor]:
    ranks, stranded = (torch.empty_like(keys, dtype=torch.int8) for _ in range(2))
    _touch(
        cdiv(keys.numel(), IDS_BLOCK), rows.bound, slots, turn, keys, ranks, stranded,
        keys.numel(), rows.layout.no_key, checked=rows.checked, BLOCK=IDS_BLOCK,
    )  # fmt: skip
    return ranks, stranded


def survey_triton(rows: Store, slots: Slots, turn: Turn) -> torch.Tensor:
    ranks = torch.empty_like(slots.keys, dtype=torch.int8)
    _survey(
        cdiv(ranks.numel(), IDS_BLOCK), slots, turn, ranks, ranks.numel(), rows.layout.no_key,
        checked=rows.checked, BLOCK=IDS_BLOCK,
    )  # fmt: skip
    size = rows.layout.cached_rows
    _halve(
        cdiv(size, IDS_BLOCK) * turn.halve, rows.index, size, checked=rows.checked, BLOCK=IDS_BLOCK
    )
    return ranks


def assign_triton(
    rows: Store, slots: Slots, keys: torch.Tensor, stranded: torch.Tensor, pairs: Pairs, turn: Turn
) -> Moves:
    size = pairs.left.numel()
    victims, no_key = rows.sorter.buffer(size), rows.layout.no_key
    _list_victims(
        cdiv(victims.numel(), IDS_BLOCK), victims, slots.keys, pairs.right, pairs.length,
        victims.numel(), no_key, checked=rows.checked, BLOCK=IDS_BLOCK,
    )  # fmt: skip
    order = rows.sorter.sort(victims)[1]
    moves = Moves(pairs.right.new_empty(size), *(keys.new_empty(size) for _ in range(3)))
    _assign(
        cdiv(size, IDS_BLOCK), rows.bound, slots, turn, keys, stranded, pairs, order, moves,
        no_key, checked=rows.checked, BLOCK=IDS_BLOCK,
    )  # fmt: skip
    return moves


@triton.jit
def entry_of(rows: Aligned, key: Tile, live: Tile) -> Tile:
    """Each key's table, its position in the index, and whether it has one."""
    table = table_of(rows, key)
    first = load(rows.places, table * PLACE + ENTRY)
    return table, first + key - load(rows.places, table * PLACE + KEY), live & (first >= 0)


@triton.jit
def _tally(counters: Ptr, table: Tile, flags: Tile, FIRST: tl.constexpr) -> None:
    """Add up `flags`, each within the first, into the columns from FIRST: one add a table."""
    left = tl.where(flags[0], table, PENDING)
    current = tl.min(left)
    while current < PENDING:
        for i in tl.static_range(len(flags)):
            count = tl.sum((flags[i] & (left == current)).to(tl.int32))
            add(counters, current * COLUMNS + FIRST + i, count.to(tl.int64), count > 0)
        current = tl.min(tl.where(left > current, left, PENDING))


@Kernel
def _touch(
    rows: Aligned, slots: Aligned, turn: Ptr, keys: Ptr, ranks: Ptr, stranded: Ptr, ids: int,
    no_key: Long, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < ids
    key = load(keys, at, inside)
    table, entry, cached = entry_of(rows, key, inside & (key != no_key))
    head = cached & (load(keys, at - 1, inside & (at > 0), -1) != key)
    found = load(rows.cache[0], entry, head)
    hit, miss = head & (found >= 0), head & (found < 0)
    slot = found & (PENDING - 1)
    pins = load(slots.pins, slot, hit)
    score = tl.where(hit, load(slots.scores, slot, hit).to(tl.int32), ~found >> 1)
    score = tl.minimum(score + 1, MOST_USES) * (1 - turn.lru)
    tl.debug_barrier()
    store(slots.pins, slot, pins | turn.pin, hit)
    store(slots.scores, slot, score, hit)
    store(rows.cache[0], entry, ~(score << 1 | 1), miss)
    claim = score
    for i in tl.static_range(_DOUBLINGS):
        far = at + (2 << i) - 1
        claim += (load(keys, far, miss & (far < ids), -1) == key).to(tl.int32)
    store(ranks, at, tl.where(miss, tl.maximum(NEVER - 1 - claim, 0), NEVER), inside)
    store(stranded, at, tl.where(miss, ~found & 1, 0), inside)
    _tally(slots.counters, table, (cached, head, miss), REQUESTED)


@Kernel
def _survey(
    slots: Aligned, turn: Ptr, ranks: Aligned, size: int, no_key: Long, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    pins = load(slots.pins, at, inside)
    score = load(slots.scores, at, inside).to(tl.int32)
    empty = load(slots.keys, at, inside) == no_key
    score = tl.minimum((score >> turn.halve) + turn.lru, MOST_AGE)
    by_age = NEVER - 1 - ((score.to(tl.float32).to(tl.int32, bitcast=True) >> 21) - 508)
    rank = tl.where(empty, 0, tl.where(turn.lru != 0, by_age, score + 1))
    store(ranks, at, tl.where(pins & turn.live != 0, NEVER, rank), inside)
    store(slots.pins, at, pins & turn.live, inside & (pins & ~turn.live != 0))
    store(slots.scores, at, score, inside & (turn.halve + turn.lru != 0))


@Kernel
def _halve(index: Aligned, size: Long, BLOCK: tl.constexpr) -> None:
    """Entries of rows with slots are not written: the model's stream may be changing them."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    history = ~load(index, at, at < size)
    store(index, at, ~(history >> 2 << 1 | history & 1), history > 1)


@Kernel
def _list_victims(
    victims: Ptr, keys: Ptr, picked: Ptr, count: Ptr, size: int, no_key: Long, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < load(count, size * 0)
    store(victims, at, tl.where(live, load(keys, load(picked, at, live), live), no_key), at < size)


@Kernel
def _assign(
    rows: Aligned, slots: Aligned, turn: Ptr, keys: Ptr, stranded: Ptr, pairs: Ptr, order: Ptr,
    moves: Ptr, no_key: Long, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index, flags = rows.cache[0], rows.cache[1]
    first = tl.program_id(0) * BLOCK
    at = first + tl.arange(0, BLOCK)
    count = load(pairs.length, first * 0)
    live = at < count
    if first < count:
        position, slot = load(pairs.left, at, live), load(pairs.right, load(order, at, live), live)
        new, old = load(keys, position, live), load(slots.keys, slot, live)
        late, dirty = load(stranded, position, live) != 0, load(flags, slot, live) != 0
        new_table, new_entry, _ = entry_of(rows, new, live)
        old_table, old_entry, full = entry_of(rows, old, live & (old != no_key))
        old_score = load(slots.scores, slot, live).to(tl.int32) * (1 - turn.lru)
        new_score = ~load(index, new_entry, live) >> 1
        tl.debug_barrier()
        store(index, old_entry, ~(old_score << 1), full)
        store(index, new_entry, slot + tl.where(late, PENDING, 0), live)
        store(slots.scores, slot, new_score, live)
        store(slots.keys, slot, new, live)
        # An earlier batch that found no slot for a late row will now use this one.
        store(slots.pins, slot, tl.where(late, turn.live, turn.pin), live)
        store(flags, slot, 0, live)
        store(moves.slots, at, slot, live)
        store(moves.out, at, tl.where(dirty, old, no_key), live)
        store(moves.early, at, tl.where(late, no_key, new), live)
        store(moves.late, at, tl.where(late, new, no_key), live)
        _tally(slots.counters, new_table, (live,), ADMITTED)
        _tally(slots.counters, old_table, (full, dirty), EVICTIONS)
