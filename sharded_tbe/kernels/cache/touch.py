"""The first step of a sweep: pin and score each batch's hits, and list its misses."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import add, load, store
from sharded_tbe.kernels.buffers import PENDING, BufferArgs, Buffers
from sharded_tbe.kernels.cache.policies import EvictionPolicy, policy_args
from sharded_tbe.kernels.cache.select import NEVER
from sharded_tbe.kernels.cache.slots import (
    MISSES,
    OWN_PIN,
    REQUESTED,
    UNIQUE,
    Entries,
    Slots,
    bypassed_in,
    bypassed_in_triton,
    count,
    count_torch,
    entries_of,
    entries_torch,
    history,
    history_triton,
    page_of,
    pages_torch,
    score_in,
    score_in_triton,
)
from sharded_tbe.kernels.launch import Aligned, Long, Ptr, Tile, cdiv, kernel
from sharded_tbe.kernels.portable import for_torch
from sharded_tbe.kernels.rows import table_of_sorted
from sharded_tbe.kernels.tiles import FEW_REGISTERS, IDS_BLOCK, SORTED_BLOCK, SORTED_WARPS

# Each doubling of a miss's uses within the batch, up to this many, counts as one more of score.
_DOUBLINGS = tl.constexpr(8)


class Misses(NamedTuple):
    """The misses of a sweep, with an element for each sorted id of its batches, end to end.

    A row is listed at its first use. Only `priorities` has a meaning at the other elements.
    """

    priorities: Aligned  # The most used miss has the lowest. Other ids have NEVER.
    keys: Ptr
    bypassed: Ptr  # Whether the row had bypassed the cache before this sweep.
    clock: Ptr  # The cache's clock before this sweep.


class SweepPart(NamedTuple):
    """A batch's place in a sweep."""

    sweep: int  # Its number. See SWEEP_NUMBERS.
    first: int  # Of the batch's elements in `Misses`.


def touch_torch(
    buffers: Buffers,
    slots: Slots,
    policy: EvictionPolicy,
    keys: torch.Tensor,
    misses: Misses,
    part: SweepPart,
) -> None:
    """Look sorted `keys` up. A miss counts as having bypassed the cache until it gets a slot."""
    index, used = buffers.require_cache().entries, for_torch(policy.used)
    distinct, uses = keys.unique_consecutive(return_counts=True)
    tables, entries, cached = entries_torch(buffers, distinct)
    starts, uses = (uses.cumsum(0) - uses)[cached], uses[cached]
    tables, entries = tables[cached], entries[cached]
    found = index[entries]
    miss = found < 0

    hit_slots = found[~miss] % PENDING.value
    slots.pins[hit_slots] |= slots.batch_pins[OWN_PIN.value]
    slots.scores[hit_slots] = used(slots.scores[hit_slots])

    scores = used(score_in(found))
    index[entries[miss]] = history(scores[miss], part.sweep)
    is_new = miss & (bypassed_in(found) != part.sweep)
    doublings = (uses[is_new, None] >= 2 << torch.arange(_DOUBLINGS.value)).sum(1)
    priorities = (NEVER.value - 1 - (scores[is_new] + doublings)).clamp(min=0)
    new_keys, listed = keys[starts[is_new]], part.first + starts[is_new]
    misses.priorities[listed] = priorities.to(torch.int8)
    misses.keys[listed] = new_keys
    misses.bypassed[listed] = (bypassed_in(found[is_new]) != 0).to(torch.int8)
    slots.page_clocks[pages_torch(buffers, slots, new_keys)] = misses.clock
    slots.clock.add_(len(new_keys))

    slots.counters[:, REQUESTED.value].index_add_(0, tables, uses)
    count_torch(slots, UNIQUE, tables)
    count_torch(slots, MISSES, tables[is_new])


def touch_triton(
    buffers: Buffers,
    slots: Slots,
    policy: EvictionPolicy,
    keys: torch.Tensor,
    misses: Misses,
    part: SweepPart,
) -> None:
    _touch(
        cdiv(keys.numel(), SORTED_BLOCK),
        buffers.args,
        slots,
        policy_args(policy),
        keys,
        keys.numel(),
        misses,
        part,
        warps=SORTED_WARPS,
        registers=FEW_REGISTERS,
        checked=buffers.checked,
        BLOCK=SORTED_BLOCK,
    )


@triton.jit
def _first_uses(
    buffers: BufferArgs, keys: Ptr, key_count: Tile, BLOCK: tl.constexpr
) -> tuple[Tile, Entries, Tile]:
    """This program's sorted keys, their entries, and which are the first use of a cached row."""
    first = tl.program_id(0) * BLOCK
    position = first + tl.arange(0, BLOCK)
    inside = position < key_count
    key = load(keys, position, inside)
    last_key = load(keys, tl.minimum(first + BLOCK, key_count) - 1)
    table = table_of_sorted(buffers, key, load(keys, first), last_key)
    entries = entries_of(buffers, table, key, inside)
    earlier_key = load(keys, position - 1, inside & (position > 0), -1)
    return key, entries, entries.cached & (earlier_key != key)


@kernel
def _touch(
    buffers: BufferArgs,
    slots: Slots,
    policy: EvictionPolicy,
    keys: Ptr,
    key_count: int,
    misses: Misses,
    part: SweepPart,
    BLOCK: tl.constexpr,
) -> None:
    """A lane takes one sorted id, and the lane of a row's first use acts for the row."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key, entries, first_use = _first_uses(buffers, keys, key_count, BLOCK)
    table, entry, cached = entries
    found = load(buffers.cache.entries, entry, first_use)
    hit, miss = first_use & (found >= 0), first_use & (found < 0)
    slot = found & (PENDING - 1)
    pins = load(slots.pins, slot, hit)
    score = tl.where(hit, load(slots.scores, slot, hit).to(tl.int32), score_in_triton(found))
    score = policy.used(score)

    # Several threads may hold one lane, and all must have read before one of them writes.
    tl.debug_barrier()
    store(slots.pins, slot, pins | load(slots.batch_pins, OWN_PIN), hit)
    store(slots.scores, slot, score, hit)
    store(buffers.cache.entries, entry, history_triton(score, part.sweep), miss)

    is_new = miss & (bypassed_in_triton(found) != part.sweep)
    new_rows = tl.sum(is_new.to(tl.int32))
    if new_rows > 0:
        worth = score
        for doubling in tl.static_range(_DOUBLINGS):
            last_use = position + (2 << doubling) - 1
            worth += (load(keys, last_use, is_new & (last_use < key_count), -1) == key).to(tl.int32)
        listed = part.first + position
        store(misses.priorities, listed, tl.maximum(NEVER - 1 - worth, 0), is_new)
        store(misses.keys, listed, key, is_new)
        store(misses.bypassed, listed, bypassed_in_triton(found) != 0, is_new)
        store(slots.page_clocks, page_of(buffers, slots, table, key), load(misses.clock, 0), is_new)
        add(slots.clock, 0, new_rows, new_rows > 0)
    count(slots, table, cached, (cached, first_use, is_new), REQUESTED)


def foresee_torch(
    buffers: Buffers, keys: torch.Tensor, priorities: torch.Tensor, priority: int
) -> None:
    """Give this priority to the slots of a batch that is queued for a later sweep."""
    _, entries, cached = entries_torch(buffers, keys)
    found = buffers.require_cache().entries[entries[cached]]
    priorities[found[found >= 0] % PENDING.value] = priority


def foresee_triton(
    buffers: Buffers, keys: torch.Tensor, priorities: torch.Tensor, priority: int
) -> None:
    _foresee(
        cdiv(keys.numel(), IDS_BLOCK),
        buffers.args,
        keys,
        keys.numel(),
        priorities,
        priority,
        checked=buffers.checked,
        BLOCK=IDS_BLOCK,
    )


@kernel
def _foresee(
    buffers: BufferArgs,
    keys: Ptr,
    key_count: int,
    priorities: Ptr,
    priority: int,
    BLOCK: tl.constexpr,
) -> None:
    _, entries, first_use = _first_uses(buffers, keys, key_count, BLOCK)
    found = load(buffers.cache.entries, entries.entry, first_use, -1)
    store(priorities, found & (PENDING - 1), priority, found >= 0)


def halve_history_torch(buffers: Buffers) -> None:
    """Halve the scores of the rows that have no slot."""
    index = buffers.require_cache().entries
    index.copy_(index.where(index >= 0, history(score_in(index) >> 1, bypassed_in(index))))


def halve_history_triton(buffers: Buffers) -> None:
    index, size = buffers.require_cache().entries, buffers.layout.cached_rows
    _halve_history(cdiv(size, IDS_BLOCK), index, size, checked=buffers.checked, BLOCK=IDS_BLOCK)


@kernel
def _halve_history(entries: Aligned, size: Long, BLOCK: tl.constexpr) -> None:
    """The entries of rows with slots are not written: the model's stream may be changing them."""
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    entry = load(entries, position, position < size)
    score = score_in_triton(entry)
    halved = history_triton(score >> 1, bypassed_in_triton(entry))
    store(entries, position, halved, (entry < 0) & (score > 0))
