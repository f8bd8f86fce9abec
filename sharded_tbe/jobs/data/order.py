"""Which rows of each global batch a rank takes.

Rows are numbered by their position in a pass, and a global batch is consecutive positions. They
come from one or more lanes, which are read side by side: of n lanes, position p is row p // n of
lane p % n. With one lane each rank takes its stretch of every batch. With more, each takes whole
lanes, and so decodes nothing that another does.
"""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sharded_tbe.jobs.data.rows import Chunk, Cursor, overlap, rows_in


class Cut(NamedTuple):
    """The place of a rank's batch in a pass. The fields are those of `Batch`."""

    rows: int
    global_rows: int
    position: int


@dataclass(frozen=True)
class Share:
    """A rank's part of a pass that goes on from position `start`."""

    start: int
    stop: int  # With one lane, this may lie beyond the end of the data.
    batch_size: int
    rank: int
    world_size: int
    lanes: int

    @property
    def own_lanes(self) -> range:
        return range(self.rank, self.lanes, self.world_size) if self.lanes > 1 else range(1)

    @property
    def min_rows(self) -> int:
        """The size that batches are padded to. Collectives need the same one on every rank."""
        return -(-self.batch_size // self.world_size) if self.world_size > 1 else 0

    def rows_before(self, position: int, lane: int) -> int:
        return len(range(lane, position, self.lanes))

    def holds(self, first: int, size: int) -> np.ndarray:
        """Which of `size` rows of one of the rank's lanes, from row `first`, are the rank's."""
        if self.lanes > 1 or self.world_size == 1:
            return np.ones(size, bool)
        place = (np.arange(size) + (first - self.start)) % self.batch_size
        return (place >= self._stretch.start) & (place < self._stretch.stop)

    def take(self, cursors: list[Cursor], position: int) -> tuple[list[list[Chunk]], Cut]:
        """The rank's rows, from each of its lanes, in the batch that starts at `position`."""
        stop = max(min(position + self.batch_size, self.stop), position)
        taken = [
            cursor.take(self.rows_before(stop, lane) - self.rows_before(position, lane))
            for lane, cursor in zip(self.own_lanes, cursors, strict=True)
        ]
        if self.lanes == 1:
            stop = position + rows_in(taken[0])
            batch = Cursor(taken[0])
            batch.take(self._stretch.start)
            taken = [batch.take(len(self._stretch))]
        return taken, Cut(sum(map(rows_in, taken)), stop - position, stop)

    @property
    def _stretch(self) -> range:
        low, high = (r * self.batch_size // self.world_size for r in (self.rank, self.rank + 1))
        return range(low, high)


def deal(sections: Iterable[int], rows: range, lanes: int) -> list[list[range]]:
    """The stretches of `rows` in each lane, given the sizes of all of a source's sections.

    Each section goes to the shortest lane. It is split only if that lane has no room for it.
    """
    dealt: list[list[range]] = [[] for _ in range(lanes)]
    # The rows that each lane still lacks, negated so that the shortest lane is on top.
    heap = [(-len(range(lane, len(rows), lanes)), lane) for lane in range(lanes)]
    heapq.heapify(heap)
    first = 0
    for size in sections:
        wanted = overlap(rows, first, size)
        rest = range(first + wanted.start, first + wanted.stop)
        while rest:
            negated_room, lane = heapq.heappop(heap)
            dealt[lane].append(rest[:-negated_room])
            rest = rest[-negated_room:]
            heapq.heappush(heap, (negated_room + len(dealt[lane][-1]), lane))
        first += size
    return dealt


def without_first(stretches: Iterable[range], count: int) -> list[range]:
    """What is left of consecutive stretches after their first `count` rows."""
    left = []
    for stretch in stretches:
        if len(stretch) > count:
            left.append(stretch[count:])
        count = max(count - len(stretch), 0)
    return left
