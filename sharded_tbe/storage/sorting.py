"""`torch.sort` and the cache's work on its result, replayed from CUDA graphs for recurring sizes.

Each is over a dozen launches, which would be most of a step's time on the host. A graph needs
fixed buffers, so it serves a narrow range of sizes and the rest is padded.
"""

import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from sharded_tbe._util.collector import collector_paused
from sharded_tbe._util.compat import current_stream_handle
from sharded_tbe.kernels.lookup.runs import SortedKeys

# Smaller batches are not worth a graph, and larger ones keep the device busy while the host
# launches.
_GRAPHED_COUNTS = range(1 << 10, 1 << 22)
# A size gets a graph once it has come this often. Counts that agree in their top bits are one size.
_SIGHTINGS_BEFORE_CAPTURE, _BITS_OF_A_SIZE = 3, 5
# With this many graphed sizes, a new one can only replace one that many sorts have not used.
_MOST_SIZES, _IDLE_SORTS = 4, 256

T = TypeVar("T")


class Sort:
    """The sort of one batch: fill `keys`, call `run`, and then `then` for any work on the result.

    This class launches as it goes.
    """

    def __init__(self, keys: torch.Tensor) -> None:
        self.keys = keys

    def run(self) -> SortedKeys:
        return SortedKeys(*self.keys.sort(stable=True))

    def then(self, work: Callable[[torch.Tensor], T], sorted_keys: torch.Tensor) -> T:
        """`work(sorted_keys)`."""
        return work(sorted_keys)


class _Graph(NamedTuple):
    """A captured function, and the tensors that each replay fills."""

    graph: Any
    result: Any

    def replay(self) -> Any:
        self.graph.replay()
        return self.result


class GraphedSort(Sort):
    """A sort that one stream replays for every batch with a number of ids in `counts`.

    `keys` is longer than the batch, and must be padded with the largest key. The results of `run`
    and `then` last until the next `run`.
    """

    @torch.inference_mode(False)
    def __init__(self, counts: range, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(torch.empty(counts.stop, dtype=dtype, device=device))
        self._stream = torch.cuda.current_stream()
        if self._stream == torch.cuda.default_stream():  # That one cannot be captured.
            self._stream = torch.cuda.Stream()
        self._sort = _capture(super().run, self._stream, pool=None)
        self.captured_work: dict[Callable[..., Any], _Graph] = {}

    def run(self) -> SortedKeys:
        return self._sort.replay()

    def then(self, work: Callable[[torch.Tensor], T], sorted_keys: torch.Tensor) -> T:
        """`work` of this sort's own, padded keys. It must launch the same kernels every time."""
        if work not in self.captured_work:
            on_padded_keys = partial(work, self._sort.result.keys)
            pool = self._sort.graph.pool()
            self.captured_work[work] = _capture(on_padded_keys, self._stream, pool)
        return self.captured_work[work].replay()


class _Size(NamedTuple):
    """The batches that one `GraphedSort` serves."""

    stream: int
    counts: range


class Sorter:
    """Hands out a `Sort` for each batch, and decides which sizes get graphs."""

    def __init__(self, device: torch.device, dtype: torch.dtype, checked: bool) -> None:
        self._device = device
        self._dtype = dtype
        # A capture takes its memory from torch's caching allocator, and cannot wait for a check.
        caching = "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ
        self._captures = device.type == "cuda" and caching and not checked
        self.graphed: dict[_Size, Sort] = {}
        self._last_used: dict[_Size, int] = {}
        self._sightings: Counter[tuple[int, int]] = Counter()  # By stream and rounded count.
        self._sorts = 0

    def lease(self, count: int) -> Sort:
        """A sort with room for `count` keys. It is the caller's until the stream's next lease."""
        if self._captures and count in _GRAPHED_COUNTS:
            sort = self.graphed_sort(current_stream_handle(self._device.index), count)
            if sort is not None:
                return sort
        return Sort(torch.empty(count, dtype=self._dtype, device=self._device))

    def graphed_sort(self, stream: int, count: int) -> Sort | None:
        """The graphed sort for `count` keys on `stream`, if that size has or now deserves one."""
        self._sorts += 1
        for size, sort in self.graphed.items():
            if size.stream == stream and count in size.counts:
                self._last_used[size] = self._sorts
                return sort
        low_bits = count.bit_length() - _BITS_OF_A_SIZE
        rounded = count >> low_bits << low_bits
        self._sightings[stream, rounded] += 1
        if self._sightings[stream, rounded] <= _SIGHTINGS_BEFORE_CAPTURE:
            return None
        new = _Size(stream, range(count * 3 // 4, count + count // 32))
        kept = self._kept_beside(new)
        if len(kept) == _MOST_SIZES:
            return None
        sort = self.capture(new.counts)
        self.graphed = {size: self.graphed[size] for size in kept} | {new: sort}
        self._last_used = {size: self._last_used[size] for size in kept} | {new: self._sorts}
        return sort

    def capture(self, counts: range) -> Sort:
        return GraphedSort(counts, self._dtype, self._device)

    def _kept_beside(self, new: _Size) -> list[_Size]:
        """A larger size replaces those that it can serve, so counts that vary end up with one."""
        kept = [
            size
            for size in self.graphed
            if size.stream != new.stream or size.counts[-1] not in new.counts
        ]
        if len(kept) < _MOST_SIZES:
            return kept
        return [size for size in kept if self._sorts - self._last_used[size] < _IDLE_SORTS]


@torch.inference_mode(False)
def _capture(work: Callable[[], Any], stream: Any, pool: Any) -> _Graph:
    # `torch.cuda.graph` would wait for the device and empty the allocator's cache.
    graph = torch.cuda.CUDAGraph()
    # Collecting a module waits for the device, which would break the capture.
    with torch.cuda.stream(stream), collector_paused():
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return _Graph(graph, work())
        finally:
            graph.capture_end()
