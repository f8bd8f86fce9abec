"""The batches in flight, from their preparation to their release.

Behind a cache, a prepared batch waits in a queue until a *sweep* fetches its rows, together with
those of the batches around it. Three rules keep every update:

- The side streams move only rows that no fetched batch uses. Each such batch has a bit, which its
  sweep sets in the slots of its rows; releasing it is a note on the host and an event.
- A row that an earlier batch may be using in host memory moves *late*, on the model's stream.
- Kernels look a row up when they run, so a move between two of them is never seen half done.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from sharded_tbe.kernels.batch import Ids
from sharded_tbe.kernels.buffers import Buffers
from sharded_tbe.kernels.lookup.linearize import Linearized
from sharded_tbe.kernels.lookup.runs import Prepared
from sharded_tbe.sizing import MAX_IN_FLIGHT, MOST_SWEEP_BATCHES
from sharded_tbe.storage.cache import Admission, Pins, RowCache
from sharded_tbe.storage.preparing import Preparer
from sharded_tbe.storage.replaying import Capturer
from sharded_tbe.storage.streams import Streams

# The oldest batch is released when there are too many, or once this many later ones have been
# prepared. It is prepared afresh if it is still wanted. That bounds pins and memory, whatever the
# caller holds on to.
MAX_AGE = 64
# There are more bits than batches, so that a bit is cleared from the slots before its next use.
_PIN_BITS = 31
# Comparing ids waits for a GPU, so there only this many prefetches are checked, unless one fails.
CHECKED_PREFETCHES = 4


@dataclass(eq=False)
class _Delivery:
    """The end of the side streams' work for one batch, or for the batches of one sweep."""

    event: Any
    # Its lists belong to the prepare stream, which must not reuse them while the others copy.
    admission: Admission | None = None
    has_arrived: bool = False  # Whether the model's stream has waited, and made the late copies.


@dataclass(eq=False)
class InFlight:
    """One batch, from its preparation to its release."""

    serial: int
    bit: int  # Of its pins. It also names its events.
    is_captured: bool
    prepared: Prepared | None = None  # None once the batch is released.
    on_side_streams: bool = False
    delivery: _Delivery | None = None  # Behind a cache, None until its rows are fetched.
    identity: Hashable = None  # What a prefetched batch is known by.
    inputs: tuple[torch.Tensor, ...] = ()  # Kept so that no other tensor gets their identity.
    copied_ids: Ids | None = None  # See `take_prefetched`.
    # With dynamic tables: the ids as rows, the version of the key map that they hold for, and
    # tensors of the prepare stream that the model's stream has yet to read.
    translated: Ids | None = None
    map_version: int | None = None
    journal: object = None

    def forget(self) -> None:
        self.prepared, self.delivery, self.inputs, self.copied_ids = None, None, (), None
        self.translated = self.journal = None


class InFlightBatches:
    """Prepares batches, fetches their rows, and keeps those rows in place until their release.

    The `captured` batches of a user's CUDA graph get neither side streams nor graphs of ours.
    """

    def __init__(
        self, buffers: Buffers, cache: RowCache | None, capturer: Capturer, captured: bool = False
    ) -> None:
        device = buffers.device
        self.cache = cache
        self.captured = captured
        self.streams: Streams = capturer.streams
        self.preparer = Preparer(buffers, capturer)
        self.prefetched: dict[Hashable, InFlight] = {}  # Those that no forward pass has taken yet.
        # The garbage collector adds to this at any moment, and the next `_start` releases them.
        self.abandoned: deque[InFlight] = deque()
        self._by_serial: dict[int, InFlight] = {}
        self._free_bits = deque(range(_PIN_BITS))
        self._last_serial = 0
        self._last_taken = 0  # Earlier prefetches are taken to have been skipped.
        self._checks_left = CHECKED_PREFETCHES if device.type == "cuda" else math.inf

    def prefetch(
        self, ids: Ids, identity: Hashable, inputs: tuple[torch.Tensor, ...], given: Ids
    ) -> InFlight:
        """Start a batch on the side streams, for a forward pass to find under `identity`.

        `given` are the ids before any key map, as that forward pass will get them.
        """
        copied = None
        if self._checks_left > 0:
            self._checks_left -= 1
            copied = Ids(given.indices.clone(), given.offsets.clone(), given.segments)
        batch = self._start(ids, on_side_streams=True)
        batch.identity, batch.inputs, batch.copied_ids = identity, inputs, copied
        if given.indices.is_cuda:  # They belong to the caller's stream, whichever that is.
            for tensor in (given.indices, given.offsets, given.segments.array):
                tensor.record_stream(self.streams.prepare)
        self.prefetched[identity] = batch
        self._fetch_if_due()
        return batch

    def take_prefetched(self, ids: Ids, identity: Hashable) -> InFlight | None:
        """The batch that was prefetched under `identity`, if it has these ids.

        Torch does not count a write through NumPy, `.data` or another library, so after such a
        write the identity is the same.
        """
        batch = self.prefetched.get(identity)
        if batch is not None and batch.copied_ids is not None:
            self.streams.order(self.streams.prepare, self.streams.model)
            copied, batch.copied_ids = batch.copied_ids, None
            if not (ids.indices.equal(copied.indices) and ids.offsets.equal(copied.offsets)):
                self._checks_left = math.inf
                for each in list(self.prefetched.values()):
                    if each is batch or each.copied_ids is None:
                        self.release(each)
        if batch is None or identity not in self.prefetched:
            return None
        # While this decides on a sweep, the batch counts as one that is still to train.
        self._last_taken = batch.serial - 1
        self._fetch_if_due()
        self._last_taken = batch.serial
        return self.prefetched.pop(identity)

    def start_now(self, source: Ids | Linearized) -> InFlight:
        """Start a batch that is needed at once. Only the side streams may change the cache."""
        batch = self._start(source, on_side_streams=self.cache is not None)
        self.arrive(batch)
        return batch

    def arrive(self, batch: InFlight) -> None:
        """Make the batch's rows usable by what the model's stream gets next."""
        if batch.delivery is None and self.cache is not None:
            self._fetch([batch], queued=[])
        delivery = batch.delivery
        if delivery is not None and not delivery.has_arrived:
            self.streams.wait(self.streams.model, delivery.event)
            if self.cache is not None and delivery.admission is not None:
                self.cache.move(delivery.admission.late)
            delivery.has_arrived = True

    def release(self, batch: InFlight) -> None:
        """Let the batch's rows go, once the model's stream has run what it holds now."""
        if batch.serial not in self._by_serial:
            return
        streams = self.streams
        if self.prefetched.get(batch.identity) is batch:
            del self.prefetched[batch.identity]
        if batch.delivery is not None and not batch.delivery.has_arrived:
            # The batch was never used, but the index is waiting for its late copies.
            current = streams.current()
            streams.use(streams.model)
            self.arrive(batch)
            streams.use(current)
        if batch.on_side_streams:  # They will reuse its slots and its memory.
            streams.order(streams.model, streams.prepare)
        batch.forget()
        del self._by_serial[batch.serial]
        self._free_bits.append(batch.bit)

    def start_afresh(self) -> None:
        """After an interruption at any point, release every batch and empty the cache."""
        self.streams.synchronize()
        self.streams.leave_side_streams()
        for batch in self._by_serial.values():
            batch.forget()
        self._by_serial.clear()
        self._free_bits = deque(range(_PIN_BITS))
        self.prefetched.clear()
        if self.cache is not None:
            with self.side_streams_paused():
                self.cache.empty()

    def refresh(self) -> None:
        """Before a forward or backward pass, take in what was written through views."""
        self.streams.follow()
        if self.cache is not None and self.cache.stale:
            with self.side_streams_paused():
                self.cache.reload()

    @contextmanager
    def side_streams_paused(self) -> Iterator[None]:
        """Work on the model's stream, after all that the side streams hold and before any more."""
        streams = self.streams
        streams.follow()
        streams.order(streams.prepare, streams.model)
        streams.order(streams.copy, streams.model)
        yield
        streams.order(streams.model, streams.prepare)

    def _start(self, source: Ids | Linearized, on_side_streams: bool) -> InFlight:
        """Prepare a batch, after what the current stream holds."""
        self._last_serial += 1
        self._release_unwanted()
        bit = self._free_bits.popleft()
        batch = InFlight(self._last_serial, bit, self.captured, on_side_streams=on_side_streams)
        self._by_serial[batch.serial] = batch
        if not on_side_streams:
            self.preparer.prepare(source, batch)
            return batch
        streams = self.streams
        current = streams.current()
        try:
            streams.order(current, streams.prepare)
            streams.use(streams.prepare)
            self.preparer.prepare(source, batch)
        finally:
            streams.use(current)
        if self.cache is None:
            batch.delivery = _Delivery(streams.mark(streams.prepare, name=bit))
        else:
            self.cache.calls += 1
        return batch

    def _fetch_if_due(self) -> None:
        """Sweep once a full sweep is queued, or as many batches as are fetched and still to train.

        The deeper the caller prefetches, the larger the sweeps, and rows always move meanwhile.
        """
        if self.cache is None:
            return
        upcoming = [each for each in self.prefetched.values() if each.serial > self._last_taken]
        queued = [each for each in upcoming if each.delivery is None]
        fetched = len(upcoming) - len(queued)
        if queued and len(queued) >= min(fetched, MOST_SWEEP_BATCHES):
            most = self.cache.batches_per_sweep(max(_keys(each).numel() for each in queued))
            # With more than one sweep's batches fetched, another might find no slots.
            if fetched <= most:
                self._fetch(queued[:most], queued[most:])

    def _fetch(self, batches: list[InFlight], queued: list[InFlight]) -> None:
        """Start one sweep for `batches`."""
        assert self.cache is not None
        fetched = [each for each in self._by_serial.values() if each.delivery is not None]
        pins = Pins(own=sum(map(_pin, batches)), live=sum(map(_pin, fetched + batches)))
        streams = self.streams
        current = streams.current()
        try:
            streams.use(streams.prepare)
            admission = self.cache.admit(list(map(_keys, batches)), list(map(_keys, queued)), pins)
            streams.order(streams.prepare, streams.copy)
            streams.use(streams.copy)
            if admission is not None:
                self.cache.move(admission.early)
        finally:
            streams.use(current)
        event = streams.mark(streams.copy, name=batches[-1].bit)
        delivery = _Delivery(event, admission)
        for batch in batches:
            batch.delivery = delivery

    def _release_unwanted(self) -> None:
        while self.abandoned:
            self.release(self.abandoned.popleft())
        while self._by_serial:
            oldest = next(iter(self._by_serial.values()))
            is_young = self._last_serial - oldest.serial <= MAX_AGE
            if is_young and len(self._by_serial) <= MAX_IN_FLIGHT:
                break
            self.release(oldest)


def _pin(batch: InFlight) -> int:
    return 1 << batch.bit


def _keys(batch: InFlight) -> torch.Tensor:
    assert batch.prepared is not None
    keys: torch.Tensor = batch.prepared.keys
    return keys
