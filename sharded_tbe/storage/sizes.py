"""Decides which sizes of batches get CUDA graphs.

A graph needs fixed buffers, so it serves a narrow range of sizes, and the rest is padded. Each
batch in flight needs buffers of its own, a *tray*, and each tray has its graph.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from sharded_tbe.storage.replaying import Capturer

# Smaller batches are not worth a graph, and larger ones keep the device busy while the host
# launches.
_GRAPHED_COUNTS = range(1 << 10, 1 << 22)
# A size gets graphs once it has come this often. Counts that agree in their top bits are one size.
_SIGHTINGS_BEFORE_CAPTURE, _BITS_OF_A_SIZE = 3, 5
_MOST_SIGHTED_SIZES = 512
# With this many graphed sizes, a new one can only replace one that many batches have not used.
_MOST_SIZES, _IDLE_BATCHES = 4, 256

T = TypeVar("T")


class _Size(NamedTuple):
    """The batches that one set of trays serves."""

    kind: Hashable  # All else that they must share, such as their stream.
    counts: range


class RecurringSizes(Generic[T]):
    """Keeps the trays of the few sizes that keep coming."""

    def __init__(self, capturer: Capturer) -> None:
        self._capturer = capturer
        self.graphed: dict[_Size, T] = {}
        self._last_used: dict[_Size, int] = {}
        self._sightings: Counter[tuple[Hashable, int]] = Counter()  # By kind and rounded count.
        self._batches = 0

    def may_serve(self, count: int) -> bool:
        return self._capturer.is_enabled and count in _GRAPHED_COUNTS

    def get(self, kind: Hashable, count: int, make: Callable[[int], T]) -> T | None:
        """The trays for `count` ids, if that size has or now deserves some.

        `make` gets the number of ids that new trays must hold.
        """
        self._batches += 1
        for size, trays in self.graphed.items():
            if size.kind == kind and count in size.counts:
                self._last_used[size] = self._batches
                return trays
        if len(self._sightings) == _MOST_SIGHTED_SIZES:
            self._sightings.clear()
        low_bits = count.bit_length() - _BITS_OF_A_SIZE
        rounded = count >> low_bits << low_bits
        self._sightings[kind, rounded] += 1
        if self._sightings[kind, rounded] <= _SIGHTINGS_BEFORE_CAPTURE:
            return None
        new = _Size(kind, range(count * 3 // 4, count + count // 32))
        kept = self._kept_beside(new)
        if len(kept) == _MOST_SIZES or not self._capturer.may_capture_now():
            return None
        trays = make(new.counts.stop)
        self._last_used[new] = self._batches
        self.graphed = {size: self.graphed[size] for size in kept} | {new: trays}
        self._last_used = {size: self._last_used[size] for size in self.graphed}
        return trays

    def _kept_beside(self, new: _Size) -> list[_Size]:
        """A larger size replaces those that it can serve, so counts that vary end up with one."""
        kept = [
            size
            for size in self.graphed
            if size.kind != new.kind or size.counts[-1] not in new.counts
        ]
        if len(kept) < _MOST_SIZES:
            return kept
        return [size for size in kept if self._batches - self._last_used[size] < _IDLE_BATCHES]
