"""The statistics of the cache and the key map, and their reports on an exponential schedule."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from sharded_tbe._util.log import InstanceLogger, report_steps
from sharded_tbe.embedding.readings import Alarm, Reading
from sharded_tbe.kernels.keymap.buffers import (
    EVICTIONS,
    EXPIRATIONS,
    INSERTS,
    NO_ROOM,
    NOT_ADMITTED,
    OCCUPIED,
)
from sharded_tbe.storage.inflight import InFlightBatches
from sharded_tbe.storage.keymap import KeyMap
from sharded_tbe.storage.memory import MemoryPlan
from sharded_tbe.tables import DynamicTable


@dataclass(frozen=True)
class DynamicStats:
    """Counts of one dynamic table. A batch counts at its forward pass, and each id once in it.

    `occupancy` is the number of rows that have an id now. An expired id counts until its row is
    reused or the module is flushed. `rejections` are ids that got no row: `no_room` of them for
    lack of one, and the others because they were not admitted yet.
    """

    capacity: int
    occupancy: int
    inserts: int
    evictions: int
    expirations: int
    rejections: int
    no_room: int

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in vars(self).items())


@dataclass(frozen=True)
class CacheStats:
    """Counts over the `cached` and `uvm` tables; `tables` has the same for each of them.

    A batch counts in `calls` when it is prepared, and in the rest when its rows are fetched. Copies
    made by `flush`, by the reload after it and by `warm_cache` are left out. `dynamic` has the
    counts of each dynamic table's key map.
    """

    calls: int = 0
    requested_ids: int = 0
    unique_ids: int = 0
    unique_misses: int = 0
    no_slot: int = 0
    evictions: int = 0
    write_backs: int = 0
    bytes_moved: int = 0
    tables: Mapping[str, "CacheStats"] = field(default_factory=dict)
    dynamic: Mapping[str, DynamicStats] = field(default_factory=dict)

    @property
    def hit_rate(self) -> float:
        """The share of each batch's distinct rows that were in the cache."""
        return 1 - self.unique_misses / self.unique_ids if self.unique_ids else 0.0

    def __str__(self) -> str:
        counts = (f"{name}={value}" for name, value in vars(self).items() if isinstance(value, int))
        return f"{' '.join(counts)} hit_rate={self.hit_rate:.4f}"


@dataclass(frozen=True)
class CacheReport:
    """What a `stats_reporter` gets: the counts since the last report, and since the start."""

    step: int
    recent: CacheStats
    total: CacheStats


class Reporting(NamedTuple):
    """Where a module's statistics go, and the step of the first report."""

    logger: InstanceLogger
    interval: int
    reporter: Callable[[CacheReport], object] | None


class _Totals(NamedTuple):
    """What a module had counted at one moment. Each reading is None without its source."""

    step: int
    calls: int
    of_cache: Reading | None
    of_keymap: Reading | None

    def readings(self) -> list[Reading]:
        return [each for each in (self.of_cache, self.of_keymap) if each is not None]


class CacheMonitor:
    """Logs a module's statistics when they are due, and hands them to the user's reporter."""

    def __init__(
        self, plan: MemoryPlan, batches: InFlightBatches, keymap: KeyMap | None, reports: Reporting
    ) -> None:
        self._plan = plan
        self._cache = batches.cache
        self._keymap = keymap
        self._streams = batches.streams
        self._logger, self._reporter = reports.logger, reports.reporter
        self._schedule = report_steps(reports.interval)
        self._steps = 0
        self._next_report = next(self._schedule)
        self._due: deque[_Totals] = deque()
        self._at_start = self._at_last_report = _Totals(0, 0, None, None)
        self._alarm = None if keymap is None else Alarm(keymap.counts, keymap.alarm)
        self._without_room = [0] * len(plan.tables)  # As of the last warning.

    def after_forward(self) -> None:
        self._steps += 1
        if self._steps == self._next_report:
            self._due.append(self._read())
            self._next_report = next(self._schedule)
        self._deliver()
        if self._alarm is not None and (counts := self._alarm.poll()) is not None:
            self._warn_of_no_room(counts)

    def stats(self) -> CacheStats:
        return self._between(self._at_start, self._now())

    def reset(self) -> None:
        self._at_start = self._at_last_report = self._now()

    def _read(self) -> _Totals:
        cache, keymap, streams = self._cache, self._keymap, self._streams
        return _Totals(
            step=self._steps,
            calls=0 if cache is None else cache.calls,
            of_cache=None if cache is None else Reading(cache.slots.counters, streams.prepare),
            of_keymap=None if keymap is None else Reading(keymap.counts, streams.model),
        )

    def _now(self) -> _Totals:
        now = self._read()
        for reading in now.readings():
            reading.wait()
        self._deliver()
        if now.of_keymap is not None:
            self._warn_of_no_room(now.of_keymap.values)
        return now

    def _deliver(self) -> None:
        while self._due and all(reading.has_arrived() for reading in self._due[0].readings()):
            now = self._due.popleft()
            recent = self._between(self._at_last_report, now)
            total = self._between(self._at_start, now)
            self._at_last_report = now
            log = partial(self._logger.info, "step %d, %s since the %s: %s", now.step)
            for span, stats in (("last report", recent), ("start", total)):
                if self._cache is not None:
                    log("cache", span, stats)
                for name, own in stats.tables.items():
                    log(f"table {name!r}", span, own)
                for name, of_ids in stats.dynamic.items():
                    log(f"ids of table {name!r}", span, of_ids)
            if self._reporter is not None:
                self._reporter(CacheReport(now.step, recent, total))

    def _warn_of_no_room(self, counts: torch.Tensor) -> None:
        assert self._alarm is not None
        totals = counts[self._plan.layout.position, NO_ROOM.value].tolist()
        for table, total, before in zip(self._plan.tables, totals, self._without_room, strict=True):
            if total > before:
                self._logger.warning(
                    "table %r: %d ids got no row and read zeros, because one batch needed about "
                    "as many rows as the capacity of %d, or more",
                    table.name,
                    total - before,
                    table.rows,
                )
        self._alarm.note_checked(has_warned=totals != self._without_room)
        self._without_room = totals

    def _between(self, then: _Totals, now: _Totals) -> CacheStats:
        calls, tables = now.calls - then.calls, {}
        totals: Counter[str] = Counter()
        for number, line in enumerate(self._growth(then.of_cache, now.of_cache)):
            if self._plan.layout.numbered(number).cached:
                requested, unique, misses, admitted, evictions, write_backs = line
                counts = {
                    "requested_ids": requested,
                    "unique_ids": unique,
                    "unique_misses": misses,
                    "no_slot": misses - admitted,
                    "evictions": evictions,
                    "write_backs": write_backs,
                    "bytes_moved": (admitted + write_backs) * self._plan.row_bytes[number],
                }
                tables[self._plan.tables[number].name] = CacheStats(
                    calls, **counts, tables={}, dynamic={}
                )
                totals.update(counts)
        dynamic = self._dynamic_between(then.of_keymap, now.of_keymap)
        return CacheStats(calls, **totals, tables=tables, dynamic=dynamic)

    def _dynamic_between(
        self, then: Reading | None, now: Reading | None
    ) -> dict[str, DynamicStats]:
        lines = zip(
            self._plan.tables, self._growth(then, now), self._growth(None, now), strict=False
        )
        return {
            table.name: DynamicStats(
                capacity=table.capacity,
                occupancy=total[OCCUPIED.value],
                inserts=growth[INSERTS.value],
                evictions=growth[EVICTIONS.value],
                expirations=growth[EXPIRATIONS.value],
                rejections=growth[NOT_ADMITTED.value] + growth[NO_ROOM.value],
                no_room=growth[NO_ROOM.value],
            )
            for table, growth, total in lines
            if isinstance(table, DynamicTable)
        }

    def _growth(self, then: Reading | None, now: Reading | None) -> list[list[int]]:
        """A line of counts for each of the user's tables, or no lines without a reading."""
        if now is None:
            return []
        counts = now.values if then is None else now.values - then.values
        return counts[self._plan.layout.position].tolist()
