"""The fully associative cache: the same steps on the CPU and the GPU, none waiting for the host."""

from typing import NamedTuple

import torch

from sharded_tbe.kernels import Kernels
from sharded_tbe.kernels.cache.assign import Match
from sharded_tbe.kernels.cache.score import MOST_USES, Slots, Turn, entries_of
from sharded_tbe.kernels.cache.transfer import Transfer
from sharded_tbe.kernels.rows import PENDING, Store
from sharded_tbe.sizing import Policy

# Use counts halve once the module has seen this many ids a slot, and this many batches. A row's
# count then spans a few turnovers of the cache, whatever its size.
_IDS_PER_HALVING, _BATCHES_PER_HALVING = 64, 8
# Writing a row back is nearly free when a miss is read from its page, so LFU credits a dirty row
# with a few uses until then. Waiting rows crowd others out, so a cache with few slots for each page
# gives fewer, and the credit ends after a number of misses that is a share of the slots.
_MOST_PATIENCE, _WAITING_SHARE = 8, 1 / 3


class Admission(NamedTuple):
    """The copies that a batch needs, in their order."""

    early: Transfer
    late: Transfer


class RowCache:
    def __init__(self, rows: Store, slots: Slots, policy: Policy, kernels: Kernels) -> None:
        self.rows, self.slots, self.kernels = rows, slots, kernels
        self.lru = int(policy == "lru")
        size = len(slots.keys)
        patience = 0 if self.lru else min(size // len(slots.pages), _MOST_PATIENCE)
        self._bits = slots.counters.new_zeros(1)  # on the device, where a CUDA graph can read them
        self.turn = Turn(
            self._bits.view(torch.int32),
            self.lru,
            rows.page_bits,
            patience,
            int(size * _WAITING_SHARE),
        )
        self.calls = 0
        self.stale = False  # host memory is whole, and may have been written behind the slots
        # The first batch halves counts that are all 0, so that no later one waits to compile that.
        self._ids, self._batches = _IDS_PER_HALVING * size, _BATCHES_PER_HALVING

    def admit(self, keys: torch.Tensor, pin: int, live: int) -> Admission | None:
        """Pin the rows of sorted `keys`, and find slots for as many of the misses as possible."""
        self.calls += 1
        if not keys.numel():
            return None
        self._decay(keys.numel())
        self._bits.fill_(live << 32 | pin)
        match = self.rows.sorter.then(self._match, keys)
        moves = self.kernels.assign(self.rows, self.slots, keys, match, self.turn)
        return Admission(
            Transfer(moves.out, moves.early, moves.slots, moves.length),
            Transfer(None, moves.late, moves.slots, moves.length, publish=True),
        )

    def _match(self, keys: torch.Tensor) -> Match:
        rows, slots, kernels = self.rows, self.slots, self.kernels
        claims = kernels.touch(rows, slots, keys, self.turn)
        victims = kernels.survey(rows, slots, claims.clock, self.turn)
        pairs = kernels.pair(claims.ranks, victims, rows.checked)
        return Match(pairs, kernels.order(rows, slots, pairs), claims.stranded)

    def _decay(self, ids: int) -> None:
        self._ids += ids
        self._batches += 1
        due = self._ids >= _IDS_PER_HALVING * self.slots.keys.numel()
        if not self.lru and due and self._batches >= _BATCHES_PER_HALVING:
            self._ids = self._batches = 0
            self.slots.scores.bitwise_right_shift_(1)
            self.kernels.halve(self.rows)

    def move(self, job: Transfer) -> None:
        self.kernels.transfer(self.rows, job)

    def write_back(self) -> None:
        assert self.rows.dirty is not None
        if not self.stale:
            self.move(Transfer(self.slots.keys, None))
            self.rows.dirty.zero_()
            self.stale = True

    def reload(self) -> None:
        self.move(Transfer(None, self.slots.keys))
        self.stale = False

    def credit(self, keys: torch.Tensor, counts: torch.Tensor) -> None:
        """Score resident rows as if they had been used in proportion to `counts`."""
        assert self.rows.index is not None
        if not self.lru:
            found = self.rows.index[entries_of(self.rows, keys)[1]]
            scores = (2 * counts / counts.min()).clamp(max=MOST_USES.value).short()
            self.slots.scores[found[found >= 0] % PENDING.value] = scores[found >= 0]
