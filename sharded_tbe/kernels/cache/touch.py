"""The first step in admitting a batch: pin and score its hits, and give its misses priorities."""

from __future__ import annotations

from typing import NamedTuple

import torch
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
from sharded_tbe.kernels.launch import Aligned, Long, Ptr, cdiv, kernel
from sharded_tbe.kernels.portable import for_torch
from sharded_tbe.kernels.tiles import IDS_BLOCK

# Each doubling of a miss's uses within the batch, up to this many, counts as one more of score.
_DOUBLINGS = tl.constexpr(8)


class Misses(NamedTuple):
    """What a batch's misses ask for. A miss is marked at the first of its sorted ids."""

    priorities: Ptr  # The most used miss has the lowest. Other ids have NEVER.
    bypassed: Ptr  # Whether the row had bypassed the cache before this batch.
    clock: Ptr  # The cache's clock before this batch.


def touch_torch(
    buffers: Buffers, slots: Slots, policy: EvictionPolicy, keys: torch.Tensor
) -> Misses:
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

    scores = used(score_in(found[miss]))
    index[entries[miss]] = history(scores, bypassed=1)
    doublings = (uses[miss, None] >= 2 << torch.arange(_DOUBLINGS.value)).sum(1)
    out = Misses(
        priorities=torch.full_like(keys, NEVER.value, dtype=torch.int8),
        bypassed=torch.zeros_like(keys, dtype=torch.int8),
        clock=slots.clock.clone(),
    )
    priorities = (NEVER.value - 1 - (scores + doublings)).clamp(min=0)
    out.priorities[starts[miss]] = priorities.to(torch.int8)
    out.bypassed[starts[miss]] = bypassed_in(found[miss]).to(torch.int8)
    slots.page_clocks[pages_torch(buffers, slots, keys[starts[miss]])] = out.clock
    slots.clock.add_(len(scores))

    slots.counters[:, REQUESTED.value].index_add_(0, tables, uses)
    count_torch(slots, UNIQUE, tables)
    count_torch(slots, MISSES, tables[miss])
    return out


def touch_triton(
    buffers: Buffers, slots: Slots, policy: EvictionPolicy, keys: torch.Tensor
) -> Misses:
    out = Misses(
        priorities=torch.empty_like(keys, dtype=torch.int8),
        bypassed=torch.empty_like(keys, dtype=torch.int8),
        clock=slots.clock.clone(),
    )
    _touch(
        cdiv(keys.numel(), IDS_BLOCK),
        buffers.args,
        slots,
        policy_args(policy),
        keys,
        keys.numel(),
        out,
        checked=buffers.checked,
        BLOCK=IDS_BLOCK,
    )
    return out


@kernel
def _touch(
    buffers: BufferArgs,
    slots: Slots,
    policy: EvictionPolicy,
    keys: Ptr,
    key_count: int,
    out: Misses,
    BLOCK: tl.constexpr,
) -> None:
    """A lane takes one sorted id, and the lane of a row's first use acts for the row."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = position < key_count
    key = load(keys, position, inside)
    table, entry, cached = entries_of(buffers, key, inside)
    first_use = cached & (load(keys, position - 1, inside & (position > 0), -1) != key)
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
    store(buffers.cache.entries, entry, history_triton(score, 1), miss)

    worth = score
    for doubling in tl.static_range(_DOUBLINGS):
        last_use = position + (2 << doubling) - 1
        worth += (load(keys, last_use, miss & (last_use < key_count), -1) == key).to(tl.int32)
    priority = tl.where(miss, tl.maximum(NEVER - 1 - worth, 0), NEVER)
    store(out.priorities, position, priority, inside)
    store(out.bypassed, position, tl.where(miss, bypassed_in_triton(found), 0), inside)
    store(slots.page_clocks, page_of(buffers, slots, table, key), load(out.clock, 0), miss)
    misses = tl.sum(miss.to(tl.int32))
    add(slots.clock, 0, misses, misses > 0)
    count(slots, table, cached, (cached, first_use, miss), REQUESTED)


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
    store(entries, position, history_triton(score >> 1, bypassed_in_triton(entry)), score > 0)
