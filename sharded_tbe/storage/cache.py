"""The fully associative cache: the same steps on the CPU and the GPU, none waiting for the host."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from sharded_tbe.kernels.buffers import PENDING, Buffers
from sharded_tbe.kernels.cache.assign import Match
from sharded_tbe.kernels.cache.policies import MOST_USES, POLICIES
from sharded_tbe.kernels.cache.scan import DirtyCredit
from sharded_tbe.kernels.cache.slots import NO_HISTORY, Slots, entries_torch
from sharded_tbe.kernels.cache.transfer import Transfer
from sharded_tbe.kernels.ops import ops_for
from sharded_tbe.sizing import BATCHES_PER_HALVING, IDS_PER_HALVING, Policy
from sharded_tbe.storage.sorting import Sort

# Dirty rows that wait for a miss in their page crowd other rows out. So their credit is at most
# this many uses, and less in a cache with few slots for each page. It ends after a number of misses
# that is this share of the slots.
_MOST_CREDIT, _WAITING_SHARE = 8, 1 / 3
# `warm_cache` gives this score to the row with the lowest count, and the others in proportion.
_LOWEST_WARM_SCORE = 2


class Pins(NamedTuple):
    """Bits in a slot's word of pins. See `Slots.batch_pins`."""

    own: int
    live: int


class Admission(NamedTuple):
    """The copies that a batch needs, in their order."""

    early: Transfer  # On the copy stream.
    late: Transfer  # On the model's stream.


class RowCache:
    """Decides which rows have slots, and copies them. `InFlightBatches` says when and where."""

    def __init__(self, buffers: Buffers, slots: Slots, policy: Policy) -> None:
        self.buffers = buffers
        self.slots = slots
        self.size = slots.scores.numel()
        self.calls = 0  # The batches so far, for the statistics.
        # Whether host memory holds every row, and may have been written behind the slots' back.
        self.stale = False
        self._policy = POLICIES[policy]
        self._ops = ops_for(buffers.device)
        credit = min(self.size // slots.page_clocks.numel(), _MOST_CREDIT)
        self._credit = DirtyCredit(
            uses=credit if self._policy.counts_uses else 0, misses=int(self.size * _WAITING_SHARE)
        )
        self._both_pins = slots.batch_pins.view(torch.int64)  # One launch then sets them both.
        # The first batch halves counts that are all 0, so that no later one waits to compile that.
        self._ids_since_halving = IDS_PER_HALVING * self.size
        self._batches_since_halving = BATCHES_PER_HALVING

    def admit(self, keys: torch.Tensor, sort: Sort, pins: Pins) -> Admission | None:
        """Pin the rows of `keys`, which `sort` has sorted, and find slots for their misses."""
        self.calls += 1
        if not keys.numel():
            return None
        if self._policy.counts_uses:
            self._halve_counts_if_due(keys.numel())
        self._both_pins.fill_(pins.live << 32 | pins.own)
        match = sort.then(self._match, keys)
        moves = self._ops.assign(self.buffers, self.slots, self._policy, keys, match)
        return Admission(
            early=Transfer(moves.evicted, moves.early, moves.slots, moves.length),
            late=Transfer(None, moves.late, moves.slots, moves.length),
        )

    def move(self, job: Transfer) -> None:
        self._ops.transfer(self.buffers, job)

    def write_back(self) -> None:
        """Copy the dirty rows to host memory. The slots are stale from then on."""
        if not self.stale:
            self.move(Transfer(evicted=self.buffers.require_cache().slot_keys, loaded=None))
            self.stale = True

    def reload(self) -> None:
        """Copy every slot's row from host memory again."""
        self.move(Transfer(evicted=None, loaded=self.buffers.require_cache().slot_keys))
        self.stale = False

    def empty(self) -> None:
        """Write the dirty rows back, and forget all rows. The index may be in any state."""
        self.write_back()
        index = self.buffers.require_cache()
        index.entries.fill_(NO_HISTORY)
        index.slot_keys.fill_(self.buffers.layout.no_key)
        self.slots.scores.zero_()
        self.slots.pins.zero_()
        self.stale = False

    def score_as_used(self, keys: torch.Tensor, counts: torch.Tensor) -> None:
        """Score those of `keys` that have slots as if used in proportion to `counts`."""
        if self._policy.counts_uses:
            found = self.buffers.require_cache().entries[entries_torch(self.buffers, keys).entry]
            scores = (_LOWEST_WARM_SCORE * counts / counts.min()).clamp(max=MOST_USES.value).short()
            self.slots.scores[found[found >= 0] % PENDING.value] = scores[found >= 0]

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Leave the batches that are admitted meanwhile out of the statistics.

        They must not use a `GraphedSort`, which holds on to the address of the real counters.
        """
        slots, calls = self.slots, self.calls
        self.slots = slots._replace(counters=torch.zeros_like(slots.counters))
        try:
            yield
        finally:
            self.slots, self.calls = slots, calls

    def _match(self, keys: torch.Tensor) -> Match:
        ops, buffers, slots = self._ops, self.buffers, self.slots
        misses = ops.touch(buffers, slots, self._policy, keys)
        victims = ops.scan_slots(buffers, slots, self._policy, self._credit, misses.clock)
        pairs = ops.pair(misses.priorities, victims, buffers.checked)
        return Match(pairs, ops.order_victims(buffers, pairs), misses.bypassed)

    def _halve_counts_if_due(self, ids: int) -> None:
        self._ids_since_halving += ids
        self._batches_since_halving += 1
        if (
            self._ids_since_halving >= IDS_PER_HALVING * self.size
            and self._batches_since_halving >= BATCHES_PER_HALVING
        ):
            self._ids_since_halving = self._batches_since_halving = 0
            self.slots.scores.bitwise_right_shift_(1)
            self._ops.halve_history(self.buffers)
