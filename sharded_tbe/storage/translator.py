"""Takes batches through the key map so that prefetching changes no result.

The map runs ahead through the prefetched training batches, in their order. Whatever else needs
the map first rewinds it to the last forward pass. The next prefetch then runs ahead again.
"""

from collections.abc import Hashable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from sharded_tbe.kernels.batch import Ids
from sharded_tbe.sizing import MAX_IN_FLIGHT
from sharded_tbe.storage.inflight import InFlight, InFlightBatches
from sharded_tbe.storage.keymap import KeyMap


@dataclass
class _Queued:
    """A training batch between its prefetch and its forward pass."""

    ids: Ids
    inputs: tuple[torch.Tensor, ...]
    batch: InFlight | None = None  # None while the map is not ahead of it.


class Translator:
    """Stands before `InFlightBatches` in a module with dynamic tables.

    A batch comes with the numbers of the `frozen` tables if it trains, and with None if it only
    reads the map.
    """

    def __init__(self, keymap: KeyMap, batches: InFlightBatches) -> None:
        self.keymap = keymap
        self._batches = batches
        self._streams = batches.streams
        self._queue: dict[Hashable, _Queued] = {}
        self._map_stream = self._streams.model  # The one that has last worked on the map.

    def prefetch(
        self,
        ids: Ids,
        identity: Hashable,
        inputs: tuple[torch.Tensor, ...],
        frozen: Set[int] | None,
    ) -> None:
        """`identity` must not be among the prefetched batches."""
        if frozen is None:
            self._rewind()
            self._queue.pop(identity, None)
            with self._on_prepare_stream():
                translated = self.keymap.find(ids)
                batch = self._batches.prefetch(translated, identity, inputs, given=ids)
                batch.translated, batch.map_version = translated, self.keymap.version
            return
        is_full = len(self._queue) == MAX_IN_FLIGHT
        if is_full or identity in self._queue or frozen != self.keymap.frozen:
            self._rewind()
        if is_full:
            del self._queue[next(iter(self._queue))]
        self._queue[identity] = _Queued(ids, inputs)
        with self._on_prepare_stream():
            if frozen != self.keymap.frozen:
                self.keymap.set_frozen(frozen)
            for each, queued in self._queue.items():
                if queued.batch is None:
                    placed = self.keymap.place(queued.ids)
                    batch = self._batches.prefetch(placed.ids, each, queued.inputs, queued.ids)
                    batch.translated, batch.journal, queued.batch = placed.ids, placed, batch

    def start(
        self, ids: Ids, identity: Hashable, frozen: Set[int] | None
    ) -> tuple[Ids, InFlight | None]:
        """For a forward pass: the translated ids, and their batch if one is in flight yet."""
        keymap, batches = self.keymap, self._batches
        trains = frozen is not None
        is_next = trains and frozen == keymap.frozen and identity == next(iter(self._queue), None)
        if identity in self._queue and not is_next:
            self._rewind()
        batch = batches.take_prefetched(ids, identity) if batches.prefetched else None
        if batch is not None:
            batches.arrive(batch)
            if not (is_next if trains else batch.map_version == keymap.version):
                batches.release(batch)
                batch = None
        if batch is None:
            translated = self._translate_now(ids, frozen)
            batch = None if batches.cache is None else batches.start_now(translated)
        else:
            assert batch.translated is not None
            translated = ids._replace(indices=batch.translated.indices)
        self._leave_queue(identity, with_earlier=trains)
        if trains:
            keymap.commit()
        return translated, batch

    def settle(self) -> KeyMap:
        """The map as of the last forward pass, for work on the model's stream."""
        self._streams.follow()
        self._rewind()
        self._hand_map_to(self._streams.model)
        return self.keymap

    def start_afresh(self) -> None:
        """After an interruption, once `InFlightBatches` has started afresh."""
        self._queue.clear()
        self._hand_map_to(self._streams.model)
        self.keymap.recover()

    def _translate_now(self, ids: Ids, frozen: Set[int] | None) -> Ids:
        keymap = self.settle()
        if frozen is None:
            return keymap.find(ids)
        if frozen != keymap.frozen:
            keymap.set_frozen(frozen)
        return keymap.place(ids).ids

    def _leave_queue(self, identity: Hashable, with_earlier: bool) -> None:
        """Training batches that were prefetched before this one are taken to have been skipped."""
        while identity in self._queue:
            del self._queue[next(iter(self._queue)) if with_earlier else identity]

    def _rewind(self) -> None:
        if not self.keymap.is_ahead:
            return
        for queued in self._queue.values():
            if queued.batch is not None:
                self._batches.release(queued.batch)
                queued.batch = None
        with self._using(self._map_stream):
            self.keymap.rewind()

    def _hand_map_to(self, stream: Any) -> None:
        if stream is not self._map_stream:
            self._streams.order(self._map_stream, stream)
            self._map_stream = stream

    @contextmanager
    def _on_prepare_stream(self) -> Iterator[None]:
        streams = self._streams
        streams.order(streams.current(), streams.prepare)
        self._hand_map_to(streams.prepare)
        with self._using(streams.prepare):
            yield

    @contextmanager
    def _using(self, stream: Any) -> Iterator[None]:
        current = self._streams.current()
        try:
            self._streams.use(stream)
            yield
        finally:
            self._streams.use(current)
