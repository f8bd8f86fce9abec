"""The batches in flight, from their preparation to their release.

Three rules keep every update:

- The side streams move only rows that no batch in flight uses. Each such batch has a bit, which
  it sets in the slots of its rows; releasing it is a note on the host and an event.
- A row that an earlier batch may be using in host memory moves *late*, on the model's stream.
- Kernels look a row up when they run, so a move between two of them is never seen half done.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from sharded_tbe.kernels.layout import Ids
from sharded_tbe.kernels.lookup.prepare import Prepared
from sharded_tbe.storage.cache import Admission, RowCache
from sharded_tbe.storage.streams import CudaStreams, Streams

# A batch is released once this many later ones have been prepared, and prepared afresh if it is
# still wanted. That bounds pins and memory whatever the caller holds on to.
WINDOW = 16
_BITS = 31  # over WINDOW, so that a bit is swept out of the slots before its next use


@dataclass(eq=False)
class Batch:
    serial: int
    prepared: Prepared | None  # None once released
    admission: Admission | None = None
    ready: Any = None  # the event that ends its work on the side streams
    identity: Hashable = None
    inputs: tuple[Any, ...] = ()  # kept so that their memory, and so their identity, is not reused


class Pipeline:
    def __init__(self, device: torch.device, cache: RowCache | None) -> None:
        self.cache = cache
        self.streams = CudaStreams(device) if device.type == "cuda" else Streams()
        self.flight: dict[int, Batch] = {}
        self.queue: dict[Hashable, Batch] = {}  # prefetched, and not yet taken by a forward
        self.abandoned: deque[Batch] = deque()  # filled by the garbage collector, at any moment
        self.serial = 0

    def start(self, prepare: Callable[[], Prepared], aside: bool) -> Batch:
        """Prepare a batch and fetch its rows, after what the current stream holds: on the side
        streams, or with no cache on the current stream itself."""
        self.serial += 1
        self._sweep()
        batch, streams = Batch(self.serial, None), self.streams
        if not aside:
            self._prepare(batch, prepare)
            return batch
        current, last = streams.current(), streams.prepare
        try:
            streams.order(current, last)
            streams.use(last)
            self._prepare(batch, prepare)
            if self.cache is not None:
                streams.order(last, streams.copy)
                streams.use(last := streams.copy)
                if batch.admission is not None:
                    self.cache.move(batch.admission.early)
            batch.ready = streams.mark(last, batch.serial % _BITS)
        finally:
            streams.use(current)
        return batch

    def _prepare(self, batch: Batch, prepare: Callable[[], Prepared]) -> None:
        batch.prepared = prepare()
        self.flight[batch.serial] = batch
        if self.cache is not None:
            live = sum(1 << serial % _BITS for serial in self.flight)
            batch.admission = self.cache.admit(batch.prepared.keys, 1 << batch.serial % _BITS, live)

    def enqueue(self, identity: Hashable, ids: Ids, given: Any, batch: Batch) -> None:
        batch.identity, batch.inputs = identity, given
        if ids.indices.is_cuda:  # They belong to the caller's stream, whichever that is.
            for tensor in (ids.indices, ids.offsets, ids.segments.array):
                tensor.record_stream(self.streams.prepare)
        self.queue[identity] = batch

    def arrive(self, batch: Batch) -> None:
        """Make the batch's rows usable by what the model's stream gets next."""
        if batch.ready is not None:
            self.streams.wait(self.streams.compute, batch.ready)
        if self.cache is not None and batch.admission is not None:
            self.cache.move(batch.admission.late)

    def refresh(self) -> None:
        """Before a forward or backward: take in what was written through views."""
        self.streams.follow()
        if self.cache is not None and self.cache.stale:
            with self.alone():
                self.cache.reload()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Work on the model's stream while the side streams stand still."""
        streams = self.streams
        streams.follow()
        streams.order(streams.prepare, streams.compute)
        streams.order(streams.copy, streams.compute)
        yield
        streams.order(streams.compute, streams.prepare)

    def release(self, batch: Batch) -> None:
        if self.flight.pop(batch.serial, None) is None:
            return
        streams = self.streams
        if self.queue.get(batch.identity) is batch:  # never used
            del self.queue[batch.identity]
            current = streams.current()
            streams.use(streams.compute)
            self.arrive(batch)
            streams.use(current)
        if batch.ready is not None:  # before the side stream reuses its slots and its memory
            streams.order(streams.compute, streams.prepare)
        batch.prepared, batch.admission, batch.inputs = None, None, ()

    def _sweep(self) -> None:
        while self.abandoned:
            self.release(self.abandoned.popleft())
        while self.flight and (oldest := next(iter(self.flight))) <= self.serial - 1 - WINDOW:
            self.release(self.flight[oldest])
