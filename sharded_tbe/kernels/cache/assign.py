"""The last step of a sweep: give each picked miss a slot, and list the copies.

This changes the index, but no slot's key or dirty flag. Those describe the data that a slot holds,
so they change with it, in `transfer.py`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.buffers import PENDING, BufferArgs, Buffers
from sharded_tbe.kernels.cache.policies import EvictionPolicy, policy_args
from sharded_tbe.kernels.cache.select import Pairs
from sharded_tbe.kernels.cache.slots import (
    ADMITTED,
    EVICTIONS,
    LIVE_PINS,
    OWN_PIN,
    WRITE_BACKS,
    Slots,
    count,
    count_torch,
    entries_of,
    entries_torch,
    history,
    history_triton,
    score_in,
    score_in_triton,
)
from sharded_tbe.kernels.cache.touch import Misses
from sharded_tbe.kernels.launch import Ptr, cdiv, kernel
from sharded_tbe.kernels.portable import for_torch
from sharded_tbe.kernels.rows import table_of
from sharded_tbe.kernels.tiles import IDS_BLOCK


class Moves(NamedTuple):
    """For each of the first `length` pairs of a miss and a slot, the keys to copy, or `no_key`.

    Misses and victims are both in the order of their addresses, in which host memory is fastest.
    """

    length: Ptr
    slots: Ptr
    evicted: Ptr  # The slot's old row, if it is dirty.
    early: Ptr  # The new row, if no batch in flight can be using it.
    late: Ptr  # The new row otherwise. It moves between two kernels of the model's stream.


def assign_torch(
    buffers: Buffers, slots: Slots, policy: EvictionPolicy, misses: Misses, pairs: Pairs
) -> Moves:
    """Point the index at the new slots: miss `pairs.misses[i]` gets slot `pairs.victims[i]`."""
    cache, no_key, length = buffers.require_cache(), buffers.layout.no_key, int(pairs.length)
    miss, slot = pairs.misses[:length], pairs.victims[:length]
    late, dirty = misses.bypassed[miss] != 0, cache.dirty[slot] != 0
    new_key, old_key = misses.keys[miss], cache.slot_keys[slot]
    new, old = entries_torch(buffers, new_key), entries_torch(buffers, old_key)

    remembered = for_torch(policy.remembered)(slots.scores[slot[old.cached]].int())
    cache.entries[old.entry[old.cached]] = history(remembered, bypassed=0)
    slots.scores[slot] = score_in(cache.entries[new.entry]).short()
    cache.entries[new.entry] = slot + late.int() * PENDING.value
    slots.pins[slot] = slots.batch_pins[torch.where(late, LIVE_PINS.value, OWN_PIN.value)]

    count_torch(slots, ADMITTED, new.table)
    count_torch(slots, EVICTIONS, old.table[old.cached])
    count_torch(slots, WRITE_BACKS, old.table[dirty])
    return Moves(
        length=pairs.length,
        slots=slot,
        evicted=old_key.where(dirty, no_key),
        early=new_key.where(~late, no_key),
        late=new_key.where(late, no_key),
    )


def assign_triton(
    buffers: Buffers, slots: Slots, policy: EvictionPolicy, misses: Misses, pairs: Pairs
) -> Moves:
    size = pairs.victims.numel()
    out = Moves(
        length=pairs.length.new_empty(1),
        slots=pairs.victims.new_empty(size),
        evicted=misses.keys.new_empty(size),
        early=misses.keys.new_empty(size),
        late=misses.keys.new_empty(size),
    )
    _assign(
        max(cdiv(size, IDS_BLOCK), 1),  # The first program writes the length.
        buffers.args,
        slots,
        policy_args(policy),
        misses,
        pairs,
        out,
        checked=buffers.checked,
        BLOCK=IDS_BLOCK,
    )
    return out


@kernel
def _assign(
    buffers: BufferArgs,
    slots: Slots,
    policy: EvictionPolicy,
    misses: Misses,
    pairs: Pairs,
    out: Moves,
    BLOCK: tl.constexpr,
) -> None:
    """A lane takes one pair of a miss and a slot."""
    first = tl.program_id(0) * BLOCK
    pair = first + tl.arange(0, BLOCK)
    length = load(pairs.length, 0)
    store(out.length, 0, length, first == 0)
    live = pair < length
    if first < length:
        miss = load(pairs.misses, pair, live)
        slot = load(pairs.victims, pair, live)
        late = load(misses.bypassed, miss, live) != 0
        dirty = load(buffers.cache.dirty, slot, live) != 0
        new_key, old_key = load(misses.keys, miss, live), load(buffers.cache.slot_keys, slot, live)
        new = entries_of(buffers, table_of(buffers, new_key), new_key, live)
        old = entries_of(buffers, table_of(buffers, old_key), old_key, live)
        old_score = policy.remembered(load(slots.scores, slot, live).to(tl.int32))
        new_score = score_in_triton(load(buffers.cache.entries, new.entry, live))

        # Several threads may hold one lane, and all must have read before one of them writes.
        tl.debug_barrier()
        store(buffers.cache.entries, old.entry, history_triton(old_score, 0), old.cached)
        store(buffers.cache.entries, new.entry, slot + tl.where(late, PENDING, 0), live)
        store(slots.scores, slot, new_score, live)
        # An earlier batch that found no slot for a late row will now use this one.
        pins = tl.where(late, load(slots.batch_pins, LIVE_PINS), load(slots.batch_pins, OWN_PIN))
        store(slots.pins, slot, pins, live)

        store(out.slots, pair, slot, live)
        store(out.evicted, pair, tl.where(dirty, old_key, buffers.no_key), live)
        store(out.early, pair, tl.where(late, buffers.no_key, new_key), live)
        store(out.late, pair, tl.where(late, new_key, buffers.no_key), live)
        count(slots, new.table, live, (live,), ADMITTED)
        count(slots, old.table, old.cached, (old.cached, dirty), EVICTIONS)
