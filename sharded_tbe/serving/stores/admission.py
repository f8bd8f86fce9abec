"""Decides when the rows that requests use enter the cache.

An admission sorts the ids and scans every slot. That pays for a large request, whose misses it then
fetches once each and in the order of their addresses. A small request reads its misses in host
memory, and its ids wait to be admitted together with those of the next ones.
"""

import torch
from torch import Tensor

from sharded_tbe.kernels.cache.slots import ADMITTED, MISSES, UNIQUE
from sharded_tbe.storage.allocation import Storage
from sharded_tbe.storage.cache import Pins, RowCache
from sharded_tbe.storage.replaying import Capturer

LARGE_REQUEST_IDS = 2**18
MOST_WAITING_IDS, MOST_WAITING_REQUESTS = 2**20, 64


class Admitter:
    """The cache of one lookup. All of its work is on the current stream."""

    def __init__(self, storage: Storage) -> None:
        assert storage.slots is not None
        self._cache = RowCache(storage.buffers, storage.slots, "lfu", Capturer())
        key_dtype = storage.layout.key_dtype
        self._waiting = torch.empty(MOST_WAITING_IDS, dtype=key_dtype, device=storage.device)
        self._waiting_ids = self._waiting_requests = 0
        self._requests = self._ids = 0
        # An admission of no row compiles the kernels, for which a request would otherwise wait.
        self._admit(self._waiting[:1].fill_(storage.layout.no_key))

    def room_for(self, count: int) -> Tensor:
        """Where to write the keys of the next request."""
        if count >= LARGE_REQUEST_IDS:
            return self._waiting.new_empty(count)
        is_full = self._waiting_ids + count > MOST_WAITING_IDS
        if is_full or self._waiting_requests == MOST_WAITING_REQUESTS:
            self._admit_waiting()
        return self._waiting[self._waiting_ids : self._waiting_ids + count]

    def before_lookup(self, keys: Tensor) -> None:
        """Take the keys that have been written into `room_for`."""
        count = keys.numel()
        self._requests += 1
        self._ids += count
        if count >= LARGE_REQUEST_IDS:
            self._admit(keys)
        else:
            self._waiting_ids += count
            self._waiting_requests += 1

    def counters(self) -> Tensor:
        """The first five fields of `LookupStats`, for all requests so far."""
        self._admit_waiting()
        totals = self._cache.slots.counters.sum(0)
        unique, misses, admitted = (totals[column.value] for column in (UNIQUE, MISSES, ADMITTED))
        on_host = totals.new_full([], self._requests), totals.new_full([], self._ids)
        return torch.stack([*on_host, unique, misses, misses - admitted])

    def _admit_waiting(self) -> None:
        if self._waiting_ids:
            keys = self._waiting[: self._waiting_ids]
            self._waiting_ids = self._waiting_requests = 0
            self._admit(keys)

    def _admit(self, keys: Tensor) -> None:
        # Earlier requests have ended by the time that this runs, so only its own rows are pinned.
        pin = 1 << self._cache.sweeps % 2
        admission = self._cache.admit([keys.sort().values], [], Pins(own=pin, live=pin))
        assert admission is not None
        self._cache.move(admission.early)
        self._cache.move(admission.late)
