"""The cache's bookkeeping: which rows miss, and which slots are worth least.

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
from sharded_tbe.kernels.cache.select import NEVER
from sharded_tbe.kernels.launch import Aligned, Kernel, Long, Ptr, Tile, cdiv
from sharded_tbe.kernels.layout import DIM, ENTRY, KEY, OFFSET, PLACE
from sharded_tbe.kernels.rows import PENDING, Store, table_of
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
    pages: torch.Tensor  # for each page of host memory, the `clock` of its last miss


class Turn(NamedTuple):
    """The cache's settings for one batch."""

    bits: torch.Tensor  # this batch's, then those of all batches in flight, this one too
    lru: int
    page_bits: int  # as in `Store`
    patience: int  # uses credited to a dirty row while it waits for a miss in its page
    wait: int  # misses elsewhere after which it waits no longer


class Claims(NamedTuple):
    """What a batch's misses ask for."""

    ranks: torch.Tensor  # of each sorted id; the most used miss is lowest
    stranded: torch.Tensor  # whether each sorted id was, before this batch
    clock: torch.Tensor  # the misses before this batch, modulo 2**32


def entries_of(rows: Store, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The table of each key, and its position in the index or -1."""
    places = rows.bound.value[0]
    tables = torch.searchsorted(places[:, KEY.value].contiguous(), keys.long(), right=True) - 1
    first = places[tables, ENTRY.value]
    cached = (first >= 0) & (keys != rows.layout.no_key)
    return tables, (first + keys - places[tables, KEY.value]).where(cached, -1)


def _pages_of(rows: Store, keys: torch.Tensor) -> torch.Tensor:
    """Each key's page, which is arbitrary for `no_key`. This runs over all slots at each step."""
    firsts, dims, offsets = rows.bound.value[0].T[[KEY.value, DIM.value, OFFSET.value]]
    tables = torch.bucketize(keys, firsts[1:].to(keys.dtype), right=True, out_int32=True)
    elements = (offsets - firsts * dims).index_select(0, tables)
    return elements.addcmul_(keys, dims.index_select(0, tables)).bitwise_right_shift_(
        rows.page_bits
    )


def _clock(slots: Slots) -> torch.Tensor:
    return slots.counters[:, MISSES.value].sum().int()


def count(slots: Slots, column: tl.constexpr, tables: torch.Tensor) -> None:
    slots.counters[:, column.value] += torch.bincount(tables, minlength=len(slots.counters))


def touch_torch(rows: Store, slots: Slots, keys: torch.Tensor, turn: Turn) -> Claims:
    """Pin and score the hits among sorted `keys`, and count and rank the misses."""
    assert rows.index is not None
    distinct, uses = keys.unique_consecutive(return_counts=True)
    tables, entries = entries_of(rows, distinct)
    cached = entries >= 0
    heads, uses = (uses.cumsum(0) - uses)[cached], uses[cached]
    tables, entries = tables[cached], entries[cached]
    found = rows.index[entries]
    miss = found < 0
    hits = found[~miss] % PENDING.value
    slots.pins[hits] |= turn.bits[0]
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
    count(slots, UNIQUE, tables)
    slots.pages[_pages_of(rows, keys[heads[miss]])] = clock = _clock(slots)
    count(slots, MISSES, tables[miss])
    return Claims(ranks, stranded, clock)


def survey_torch(rows: Store, slots: Slots, clock: torch.Tensor, turn: Turn) -> torch.Tensor:
    """Drop the pins of finished batches, age the scores, and rank each slot as a victim."""
    assert rows.dirty is not None
    slots.pins.bitwise_and_(turn.bits[1])
    if turn.lru:  # Four ranks to each doubling of age, read off its float's bits.
        ages = slots.scores.add_(1).clamp_(max=MOST_AGE.value)
        ranks = NEVER.value - 1 - ((ages.float().view(torch.int32) >> 21) - 508)
    else:
        ranks = slots.scores + 1
    if turn.patience:
        waited = clock - slots.pages
        credits = ((waited > 0) & (waited <= turn.wait)).to(torch.int8) * turn.patience
        pages = _pages_of(rows, slots.keys).clamp_(0, len(credits) - 1)
        ranks.addcmul_(credits.index_select(0, pages), rows.dirty).clamp_(max=NEVER.value - 1)
    ranks = ranks.to(torch.int8).masked_fill_(slots.keys == rows.layout.no_key, 0)
    return ranks.masked_fill_(slots.pins != 0, NEVER.value)


def halve_torch(rows: Store) -> None:
    """Halve the use counts of the rows that have no slot."""
    assert rows.index is not None
    history = ~rows.index
    rows.index.copy_(rows.index.where(rows.index >= 0, ~(history >> 2 << 1 | history & 1)))


def touch_triton(rows: Store, slots: Slots, keys: torch.Tensor, turn: Turn) -> Claims:
    ranks, stranded = (torch.empty_like(keys, dtype=torch.int8) for _ in range(2))
    claims = Claims(ranks, stranded, _clock(slots))
    _touch(
        cdiv(keys.numel(), IDS_BLOCK), rows.bound, slots, turn, keys, claims, keys.numel(),
        rows.layout.no_key, checked=rows.checked, BLOCK=IDS_BLOCK,
    )  # fmt: skip
    return claims


def survey_triton(rows: Store, slots: Slots, clock: torch.Tensor, turn: Turn) -> torch.Tensor:
    ranks = torch.empty_like(slots.keys, dtype=torch.int8)
    _survey(
        cdiv(ranks.numel(), IDS_BLOCK), rows.bound, slots, turn, clock, ranks, ranks.numel(),
        rows.layout.no_key, checked=rows.checked, BLOCK=IDS_BLOCK,
    )  # fmt: skip
    return ranks


def halve_triton(rows: Store) -> None:
    size = rows.layout.cached_rows
    _halve(cdiv(size, IDS_BLOCK), rows.index, size, checked=rows.checked, BLOCK=IDS_BLOCK)


@triton.jit
def entry_of(rows: Aligned, key: Tile, live: Tile) -> Tile:
    """Each key's table, its position in the index, and whether it has one."""
    table = table_of(rows, key)
    first = load(rows.places, table * PLACE + ENTRY)
    return table, first + key - load(rows.places, table * PLACE + KEY), live & (first >= 0)


@triton.jit
def _page_of(rows: Aligned, table: Tile, key: Tile, turn: Ptr) -> Tile:
    line = table * PLACE
    row = key - load(rows.places, line + KEY)
    first = load(rows.places, line + OFFSET) + row * load(rows.places, line + DIM)
    return first >> turn.page_bits


@triton.jit
def tally(counters: Ptr, table: Tile, flags: Tile, FIRST: tl.constexpr) -> None:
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
    rows: Aligned, slots: Aligned, turn: Ptr, keys: Ptr, claims: Ptr, ids: int, no_key: Long,
    BLOCK: tl.constexpr,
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
    store(slots.pins, slot, pins | load(turn.bits, ids * 0), hit)
    store(slots.scores, slot, score, hit)
    store(rows.cache[0], entry, ~(score << 1 | 1), miss)
    claim = score
    for i in tl.static_range(_DOUBLINGS):
        far = at + (2 << i) - 1
        claim += (load(keys, far, miss & (far < ids), -1) == key).to(tl.int32)
    store(claims.ranks, at, tl.where(miss, tl.maximum(NEVER - 1 - claim, 0), NEVER), inside)
    store(claims.stranded, at, tl.where(miss, ~found & 1, 0), inside)
    store(slots.pages, _page_of(rows, table, key, turn), load(claims.clock, ids * 0), miss)
    tally(slots.counters, table, (cached, head, miss), REQUESTED)


@Kernel
def _survey(
    rows: Aligned, slots: Aligned, turn: Ptr, clock: Ptr, ranks: Aligned, size: int, no_key: Long,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    pins, live = load(slots.pins, at, inside), load(turn.bits, size * 0 + 1)
    key = load(slots.keys, at, inside)
    score = tl.minimum(load(slots.scores, at, inside).to(tl.int32) + turn.lru, MOST_AGE)
    by_age = NEVER - 1 - ((score.to(tl.float32).to(tl.int32, bitcast=True) >> 21) - 508)
    rank = tl.where(key == no_key, 0, tl.where(turn.lru != 0, by_age, score + 1))
    if turn.patience != 0:
        dirty = load(rows.cache[1], at, inside) != 0
        page = _page_of(rows, table_of(rows, key), key, turn)
        waited = load(clock, size * 0) - load(slots.pages, page, dirty)
        waiting = dirty & (waited > 0) & (waited <= turn.wait)
        rank = tl.where(waiting, tl.minimum(rank + turn.patience, NEVER - 1), rank)
    store(ranks, at, tl.where(pins & live != 0, NEVER, rank), inside)
    store(slots.pins, at, pins & live, inside & (pins & ~live != 0))
    store(slots.scores, at, score, inside & (turn.lru != 0))


@Kernel
def _halve(index: Aligned, size: Long, BLOCK: tl.constexpr) -> None:
    """Entries of rows with slots are not written: the model's stream may be changing them."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    history = ~load(index, at, at < size)
    store(index, at, ~(history >> 2 << 1 | history & 1), history > 1)
