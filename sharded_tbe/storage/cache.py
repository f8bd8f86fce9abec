"""The fully associative cache: the same steps on the CPU and the GPU, none waiting for the host."""

from typing import NamedTuple

import torch

from sharded_tbe.kernels import Kernels
from sharded_tbe.kernels.policy import MOST_USES, Slots, Turn, entries_of
from sharded_tbe.kernels.rows import PENDING, Store
from sharded_tbe.kernels.transfer import Transfer
from sharded_tbe.tables import Policy

# Use counts halve once the module has seen this many ids a slot, and this many batches. A row's
# count then spans a few turnovers of the cache, whatever its size.
_IDS_PER_HALVING, _BATCHES_PER_HALVING = 64, 8


class Admission(NamedTuple):
    """The copies that a batch needs, in their order."""

    early: Transfer
    late: Transfer


class RowCache:
    def __init__(self, rows: Store, slots: Slots, policy: Policy, kernels: Kernels) -> None:
        self.rows, self.slots, self.kernels = rows, slots, kernels
        self.lru = int(policy == "lru")
        self.calls = 0
        self.stale = False  # host memory is whole, and may have been written behind the slots
        self._ids = self._batches = 0

    def admit(self, keys: torch.Tensor, pin: int, live: int) -> Admission | None:
        """Pin the rows of sorted `keys`, and find slots for as many of the misses as possible."""
        self.calls += 1
        if not keys.numel():
            return None
        rows, slots, kernels = self.rows, self.slots, self.kernels
        turn = Turn(pin, live, self._tick(keys.numel()), self.lru)
        claims, stranded = kernels.touch(rows, slots, keys, turn)
        pairs = kernels.pair(claims, kernels.survey(rows, slots, turn), rows.checked)
        moves = kernels.assign(rows, slots, keys, stranded, pairs, turn)
        return Admission(
            Transfer(moves.out, moves.early, moves.slots, pairs.length),
            Transfer(None, moves.late, moves.slots, pairs.length, publish=True),
        )

    def _tick(self, ids: int) -> int:
        self._ids += ids
        self._batches += 1
        due = self._ids >= _IDS_PER_HALVING * self.slots.keys.numel()
        if self.lru or not due or self._batches < _BATCHES_PER_HALVING:
            return 0
        self._ids = self._batches = 0
        return 1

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
