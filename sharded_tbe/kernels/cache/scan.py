"""The second step in a sweep: give every slot a priority as a victim.

On the way, the scan drops the pins of finished batches and ages the scores.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.buffers import BufferArgs, Buffers
from sharded_tbe.kernels.cache.policies import EvictionPolicy, policy_args
from sharded_tbe.kernels.cache.select import MOST_PRIORITY, NEVER
from sharded_tbe.kernels.cache.slots import LIVE_PINS, Slots, page_of, pages_torch
from sharded_tbe.kernels.launch import Aligned, Ptr, cdiv, kernel
from sharded_tbe.kernels.portable import for_torch
from sharded_tbe.kernels.rows import table_of
from sharded_tbe.kernels.tiles import IDS_BLOCK

_EMPTY = tl.constexpr(0)  # The priority of a slot that holds no row.


class DirtyCredit(NamedTuple):
    """Keeps a dirty row a little longer, until a batch misses a row in the same page.

    Writing a row back costs almost nothing when its page of host memory is being read anyway.
    """

    uses: int  # Added to the row's priority while it waits. 0 turns the credit off.
    misses: int  # The credit ends once this many misses have all passed its page by.


class Ranking(NamedTuple):
    """What a scan is given."""

    clock: Ptr  # As in `Misses`.
    priorities: Aligned  # Zeros, but for the slots that `foresee` has marked. The scan fills it.


def scan_slots_torch(
    buffers: Buffers, slots: Slots, policy: EvictionPolicy, credit: DirtyCredit, ranking: Ranking
) -> None:
    cache = buffers.require_cache()
    slots.pins.bitwise_and_(slots.batch_pins[LIVE_PINS.value])
    slots.scores.copy_(for_torch(policy.aged)(slots.scores))
    priorities = for_torch(policy.priority)(slots.scores)
    if credit.uses:
        waited = ranking.clock - slots.page_clocks
        credits = ((waited > 0) & (waited <= credit.misses)).to(torch.int8) * credit.uses
        pages = pages_torch(buffers, slots, cache.slot_keys).clamp_(0, len(credits) - 1)
        priorities = priorities.addcmul(credits.index_select(0, pages), cache.dirty)
        priorities.clamp_(max=MOST_PRIORITY.value)
    priorities = priorities.to(torch.int8)
    priorities.masked_fill_(cache.slot_keys == buffers.layout.no_key, _EMPTY.value)
    priorities.masked_fill_(slots.pins != 0, NEVER.value)
    torch.maximum(ranking.priorities, priorities, out=ranking.priorities)


def scan_slots_triton(
    buffers: Buffers, slots: Slots, policy: EvictionPolicy, credit: DirtyCredit, ranking: Ranking
) -> None:
    count = ranking.priorities.numel()
    _scan_slots(
        cdiv(count, IDS_BLOCK),
        buffers.args,
        slots,
        policy_args(policy),
        credit,
        ranking,
        count,
        checked=buffers.checked,
        BLOCK=IDS_BLOCK,
    )


@kernel
def _scan_slots(
    buffers: BufferArgs,
    slots: Slots,
    policy: EvictionPolicy,
    credit: DirtyCredit,
    ranking: Ranking,
    slot_count: int,
    BLOCK: tl.constexpr,
) -> None:
    """A lane takes one slot. Pins and scores are written only where they change."""
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = slot < slot_count
    pins = load(slots.pins, slot, inside)
    live_pins = pins & load(slots.batch_pins, LIVE_PINS)
    key = load(buffers.cache.slot_keys, slot, inside)
    old_score = load(slots.scores, slot, inside).to(tl.int32)
    score = policy.aged(old_score)
    priority = tl.where(key == buffers.no_key, _EMPTY, policy.priority(score))
    if credit.uses != 0:
        # The row of a pinned slot may be on its way, with its key and its flag in any state.
        dirty = (load(buffers.cache.dirty, slot, inside) != 0) & (live_pins == 0)
        page = page_of(buffers, slots, table_of(buffers, key), key)
        waited = load(ranking.clock, 0) - load(slots.page_clocks, page, dirty)
        waiting = dirty & (waited > 0) & (waited <= credit.misses)
        priority = tl.where(waiting, tl.minimum(priority + credit.uses, MOST_PRIORITY), priority)
    priority = tl.maximum(priority, load(ranking.priorities, slot, inside))
    store(ranking.priorities, slot, tl.where(live_pins != 0, NEVER, priority), inside)
    store(slots.pins, slot, live_pins, inside & (live_pins != pins))
    store(slots.scores, slot, score, inside & (score != old_score))
