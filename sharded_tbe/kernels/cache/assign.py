"""Gives each picked miss a slot, and lists the rows that have to move for that."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.cache.score import (
    ADMITTED,
    EVICTIONS,
    WRITE_BACKS,
    Slots,
    Turn,
    count,
    entries_of,
    entry_of,
    tally,
)
from sharded_tbe.kernels.cache.select import Pairs
from sharded_tbe.kernels.launch import Aligned, Kernel, Long, Ptr, cdiv
from sharded_tbe.kernels.rows import PENDING, Store
from sharded_tbe.kernels.tiles import IDS_BLOCK

_LAST = tl.constexpr(2**15 - 1)


class Match(NamedTuple):
    """Picked misses and slots: miss `pairs.left[i]` is to get slot `pairs.right[order[i]]`."""

    pairs: Pairs
    order: torch.Tensor
    stranded: torch.Tensor  # as in `Claims`


class Moves(NamedTuple):
    """For each of the first `length` pairs of a miss and a slot, the key to move, or `no_key`.

    Misses and victims are both in address order, in which host memory is fastest.
    """

    length: torch.Tensor
    slots: torch.Tensor
    out: torch.Tensor  # the slot's dirty row
    early: torch.Tensor  # the new row, if no batch in flight can be using it
    late: torch.Tensor  # the new row otherwise; it moves between two kernels of the model's stream


def _coarse(rows: Store) -> int:
    """Bits that victims' keys lose for their sort, which 16-bit keys make twice as fast."""
    return max(rows.layout.no_key.bit_length() - 15, 0)


def order_torch(rows: Store, slots: Slots, pairs: Pairs) -> torch.Tensor:
    """The order of the picked slots by the addresses of their rows, roughly."""
    return (slots.keys[pairs.right] >> _coarse(rows)).argsort(stable=True)


def assign_torch(rows: Store, slots: Slots, keys: torch.Tensor, match: Match, turn: Turn) -> Moves:
    assert rows.index is not None
    assert rows.dirty is not None
    pairs, no_key = match.pairs, rows.layout.no_key
    slot, late = pairs.right[match.order], match.stranded[pairs.left] != 0
    new, old = keys[pairs.left], slots.keys[slot]
    full, dirty = old != no_key, rows.dirty[slot] != 0
    old_tables, old_entries = entries_of(rows, old)
    new_tables, new_entries = entries_of(rows, new)
    rows.index[old_entries[full]] = ~(slots.scores[slot[full]].int() * (1 - turn.lru) << 1)
    slots.scores[slot] = (~rows.index[new_entries] >> 1).short()
    rows.index[new_entries] = slot + late.int() * PENDING.value
    slots.keys[slot] = new
    slots.pins[slot] = turn.bits[late.int()]
    rows.dirty[slot] = 0
    count(slots, ADMITTED, new_tables)
    count(slots, EVICTIONS, old_tables[full])
    count(slots, WRITE_BACKS, old_tables[dirty])
    lists = old.where(dirty, no_key), new.where(~late, no_key), new.where(late, no_key)
    return Moves(pairs.length, slot, *lists)


def order_triton(rows: Store, slots: Slots, pairs: Pairs) -> torch.Tensor:
    victims = torch.empty_like(pairs.right, dtype=torch.int16)
    _list_victims(
        cdiv(victims.numel(), IDS_BLOCK), victims, slots.keys, pairs.right, pairs.length,
        victims.numel(), _coarse(rows), checked=rows.checked, BLOCK=IDS_BLOCK,
    )  # fmt: skip
    return victims.argsort(stable=True)


def assign_triton(rows: Store, slots: Slots, keys: torch.Tensor, match: Match, turn: Turn) -> Moves:
    size, new = min(keys.numel(), slots.keys.numel()), match.pairs.right.new_empty
    moves = Moves(new(1), new(size), *(keys.new_empty(size) for _ in range(3)))
    _assign(
        cdiv(size, IDS_BLOCK), rows.bound, slots, turn, keys, *match, moves, rows.layout.no_key,
        checked=rows.checked, BLOCK=IDS_BLOCK,
    )  # fmt: skip
    return moves


@Kernel
def _list_victims(
    victims: Ptr, keys: Ptr, picked: Ptr, length: Ptr, size: int, coarse: int, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < load(length, size * 0)
    key = load(keys, load(picked, at, live), live)
    store(victims, at, tl.where(live, key >> coarse, _LAST), at < size)


@Kernel
def _assign(
    rows: Aligned, slots: Aligned, turn: Ptr, keys: Ptr, pairs: Ptr, order: Ptr, stranded: Ptr,
    moves: Ptr, no_key: Long, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index, flags = rows.cache[0], rows.cache[1]
    first = tl.program_id(0) * BLOCK
    at = first + tl.arange(0, BLOCK)
    length = load(pairs.length, first * 0)
    store(moves.length, first * 0, length, first == 0)
    live = at < length
    if first < length:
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
        store(slots.pins, slot, load(turn.bits, late.to(tl.int32)), live)
        store(flags, slot, 0, live)
        store(moves.slots, at, slot, live)
        store(moves.out, at, tl.where(dirty, old, no_key), live)
        store(moves.early, at, tl.where(late, no_key, new), live)
        store(moves.late, at, tl.where(late, new, no_key), live)
        tally(slots.counters, new_table, (live,), ADMITTED)
        tally(slots.counters, old_table, (full, dirty), EVICTIONS)
