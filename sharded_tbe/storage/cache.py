"""The fully associative cache: the same steps on the CPU and the GPU, none waiting for the host."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from sharded_tbe.kernels.buffers import PENDING, Buffers
from sharded_tbe.kernels.cache.policies import MOST_USES, POLICIES
from sharded_tbe.kernels.cache.scan import DirtyCredit, Ranking
from sharded_tbe.kernels.cache.select import NEVER, Pairs
from sharded_tbe.kernels.cache.slots import NO_HISTORY, SWEEP_NUMBERS, UNIQUE, Slots, entries_torch
from sharded_tbe.kernels.cache.touch import Misses, SweepPart
from sharded_tbe.kernels.cache.transfer import Transfer
from sharded_tbe.kernels.ops import ops_for
from sharded_tbe.sizing import (
    BATCHES_PER_HALVING,
    IDS_PER_HALVING,
    NEXT_USES,
    SWEEP_ROWS,
    Policy,
    batches_per_sweep,
)
from sharded_tbe.storage.replaying import Capturer, Recurring

# Dirty rows that wait for a miss in their page crowd other rows out. So their credit is at most
# this many uses, and less in a cache with few slots for each page. It ends after a number of misses
# that is this share of the slots.
_MOST_CREDIT, _WAITING_SHARE = 8, 1 / 3
# `warm_cache` gives this score to the row with the lowest count, and the others in proportion.
_LOWEST_WARM_SCORE = 2
# The distinct rows of a batch are counted for the host in one of this many sweeps.
_SWEEPS_PER_READING = 32
_SWEEPS_BEFORE_CAPTURE = 3
# Lists are made smaller once this many sweeps in a row have used less than this share of them. That
# is rare, because torch keeps the memory of a graph that is dropped.
_SWEEPS_BEFORE_SHRINKING, _MOSTLY_EMPTY = 1024, 1 / 32
# Sweeps of fewer ids are not worth a graph.
_LEAST_GRAPHED_IDS = 1 << 10
# Batches share a sweep only up to this many ids, which bounds the memory of its lists.
_MOST_LISTED_IDS = 1 << 26


class Pins(NamedTuple):
    """Bits in a slot's word of pins. See `Slots.batch_pins`."""

    own: int
    live: int


class Admission(NamedTuple):
    """The copies that a sweep needs, in their order."""

    early: Transfer  # On the copy stream.
    late: Transfer  # On the model's stream.


class _Lists:
    """The misses of a sweep and the ranking of the slots, in buffers that a graph can keep."""

    @torch.inference_mode(False)
    def __init__(self, cache: "RowCache", ids: int, moves: int, capturer: Capturer) -> None:
        self.ids, self.moves = ids, moves  # The most that a sweep can have.
        self.mostly_empty_sweeps = 0
        slot_keys, clock = cache.buffers.require_cache().slot_keys, cache.slots.clock.clone()
        self.misses = Misses(
            priorities=slot_keys.new_full((ids,), NEVER.value, dtype=torch.int8),
            keys=slot_keys.new_empty(ids),
            bypassed=slot_keys.new_empty(ids, dtype=torch.int8),
            clock=clock,
        )
        self.ranking = Ranking(clock, torch.zeros_like(slot_keys, dtype=torch.int8))
        self.replay = Recurring[Pairs](capturer, _SWEEPS_BEFORE_CAPTURE)


class RowCache:
    """Decides which rows have slots, and copies them. `InFlightBatches` says when and where."""

    def __init__(self, buffers: Buffers, slots: Slots, policy: Policy, capturer: Capturer) -> None:
        self._capturer = capturer
        self.buffers = buffers
        self.slots = slots
        self.size = slots.scores.numel()
        self.calls = 0  # The batches that have been prepared, for the statistics.
        self.sweeps = 0
        self.lists: _Lists | None = None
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
        # The distinct rows of a recent batch, or 0. The device writes it, and the host never waits.
        is_pinned = buffers.device.type == "cuda"
        self._batch_rows = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=is_pinned)

    def batches_per_sweep(self, ids: int) -> int:
        """How many batches of `ids` ids a sweep should take at most."""
        rows = min(int(self._batch_rows) or ids, ids)
        return min(batches_per_sweep(self.size, rows), max(_MOST_LISTED_IDS // max(ids, 1), 1))

    def admit(
        self, batches: Sequence[torch.Tensor], queued: Sequence[torch.Tensor], pins: Pins
    ) -> Admission | None:
        """Pin the rows of some batches' sorted keys, and find slots for their misses.

        The rows of the first few `queued` batches, which come next, are the last to be evicted.
        """
        sizes = [keys.numel() for keys in batches]
        if not any(sizes):
            return None
        lists = self._lists_for(sizes)
        self._both_pins.fill_(pins.live << 32 | pins.own)
        self._touch(batches, lists.misses)
        for distance, keys in reversed(list(enumerate(queued[:NEXT_USES]))):
            priority = NEVER.value - 1 - distance
            self._ops.foresee(self.buffers, keys, lists.ranking.priorities, priority)
        match = partial(self._match, lists)
        pairs = lists.replay.run(match) if lists.ids >= _LEAST_GRAPHED_IDS else match()
        moves = self._ops.assign(self.buffers, self.slots, self._policy, lists.misses, pairs)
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
        self.lists = None
        self.stale = False

    def score_as_used(self, keys: torch.Tensor, counts: torch.Tensor) -> None:
        """Score those of `keys` that have slots as if used in proportion to `counts`."""
        if self._policy.counts_uses:
            found = self.buffers.require_cache().entries[entries_torch(self.buffers, keys).entry]
            scores = (_LOWEST_WARM_SCORE * counts / counts.min()).clamp(max=MOST_USES.value).short()
            self.slots.scores[found[found >= 0] % PENDING.value] = scores[found >= 0]

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Leave the batches that are admitted meanwhile out of the statistics."""
        slots, calls = self.slots, self.calls
        self.slots = slots._replace(counters=torch.zeros_like(slots.counters))
        try:
            yield
        finally:
            self.slots, self.calls, self.lists = slots, calls, None

    def _lists_for(self, sizes: Sequence[int]) -> _Lists:
        """Lists with room for batches of these sizes. They are kept for later sweeps."""

        def most_moves(ids: int, largest_batch: int) -> int:
            return min(self.size, ids, max(largest_batch, SWEEP_ROWS))

        lists, ids, largest = self.lists, sum(sizes), max(sizes)
        if lists is not None and ids <= lists.ids and most_moves(ids, largest) <= lists.moves:
            is_mostly_empty = ids < _MOSTLY_EMPTY * lists.ids
            lists.mostly_empty_sweeps = lists.mostly_empty_sweeps + 1 if is_mostly_empty else 0
            if lists.mostly_empty_sweeps < _SWEEPS_BEFORE_SHRINKING:
                return lists
        ids, largest = ids + ids // 16, largest + largest // 16
        moves = most_moves(ids, largest)
        if lists is not None and lists.mostly_empty_sweeps < _SWEEPS_BEFORE_SHRINKING:
            ids, moves = max(ids, lists.ids), max(moves, lists.moves)
        self.lists = lists = None  # This frees the old ones first.
        self.lists = _Lists(self, ids, moves, self._capturer)
        return self.lists

    def _touch(self, batches: Sequence[torch.Tensor], misses: Misses) -> None:
        before = self._distinct_rows() if self.sweeps % _SWEEPS_PER_READING == 0 else None
        part = SweepPart(sweep=self.sweeps % SWEEP_NUMBERS + 1, first=0)
        self.sweeps += 1
        for keys in batches:
            if self._policy.counts_uses:
                self._halve_counts_if_due(keys.numel())
            self._ops.touch(self.buffers, self.slots, self._policy, keys, misses, part)
            part = SweepPart(part.sweep, part.first + keys.numel())
        if before is not None:
            per_batch = (self._distinct_rows() - before) // len(batches)
            self._batch_rows.copy_(per_batch, non_blocking=True)

    def _distinct_rows(self) -> torch.Tensor:
        """Those of each batch so far, added up."""
        return self.slots.counters[:, UNIQUE.value].sum()

    def _match(self, lists: _Lists) -> Pairs:
        """Pair misses with slots, and leave the lists ready for the next sweep."""
        ops, buffers, misses, ranking = self._ops, self.buffers, lists.misses, lists.ranking
        ops.scan_slots(buffers, self.slots, self._policy, self._credit, ranking)
        pairs = ops.pair(misses.priorities, ranking.priorities, lists.moves, buffers.checked)
        misses.priorities.fill_(NEVER.value)
        misses.clock.copy_(self.slots.clock)
        ranking.priorities.zero_()
        return ops.order_pairs(buffers, misses.keys, pairs)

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
