"""The cache's statistics, and their reports on an exponential schedule."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from sharded_tbe._util.log import InstanceLogger, report_steps
from sharded_tbe.embedding.readings import Reading
from sharded_tbe.storage.inflight import InFlightBatches
from sharded_tbe.storage.memory import MemoryPlan


@dataclass(frozen=True)
class CacheStats:
    """Counts over the `cached` and `uvm` tables; `tables` has the same for each of them.

    A batch counts when it is prepared, so one that is prefetched is already in. Copies made by
    `flush`, by the reload after it and by `warm_cache` are left out.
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

    @property
    def hit_rate(self) -> float:
        """The share of each batch's distinct rows that were in the cache."""
        return 1 - self.unique_misses / self.unique_ids if self.unique_ids else 0.0

    def __str__(self) -> str:
        counts = (f"{name}={value}" for name, value in vars(self).items() if name != "tables")
        return f"{' '.join(counts)} hit_rate={self.hit_rate:.4f}"


@dataclass(frozen=True)
class CacheReport:
    """What a `stats_reporter` gets: the counts since the last report, and since the start."""

    step: int
    recent: CacheStats
    total: CacheStats


class _Totals(NamedTuple):
    """What the cache had counted at one moment."""

    calls: int
    counters: torch.Tensor  # A copy of `Slots.counters` on the host.


class _DueReport(NamedTuple):
    """A report whose counters are on their way from the device."""

    step: int
    calls: int
    reading: Reading


class CacheMonitor:
    """Logs the statistics of a cache when they are due, and hands them to the user's reporter."""

    def __init__(
        self,
        plan: MemoryPlan,
        batches: InFlightBatches,
        logger: InstanceLogger,
        interval: int,
        reporter: Callable[[CacheReport], object] | None,
    ) -> None:
        assert batches.cache is not None
        self._plan = plan
        self._cache = batches.cache
        self._stream = batches.streams.prepare
        self._logger = logger
        self._reporter = reporter
        self._schedule = report_steps(interval)
        self._steps = 0
        self._next_report = next(self._schedule)
        self._due: deque[_DueReport] = deque()
        zeros = torch.zeros_like(self._cache.slots.counters, device="cpu")
        self._at_start = self._at_last_report = _Totals(0, zeros)

    def after_forward(self) -> None:
        self._steps += 1
        if self._steps == self._next_report:
            self._due.append(_DueReport(self._steps, self._cache.calls, self._read()))
            self._next_report = next(self._schedule)
        self._deliver()

    def stats(self) -> CacheStats:
        return self._between(self._at_start, self._now())

    def reset(self) -> None:
        self._at_start = self._at_last_report = self._now()

    def _read(self) -> Reading:
        return Reading(self._cache.slots.counters, self._stream)

    def _now(self) -> _Totals:
        reading = self._read()
        reading.wait()
        self._deliver()
        return _Totals(self._cache.calls, reading.values)

    def _deliver(self) -> None:
        while self._due and self._due[0].reading.has_arrived():
            step, calls, reading = self._due.popleft()
            now = _Totals(calls, reading.values)
            recent = self._between(self._at_last_report, now)
            total = self._between(self._at_start, now)
            self._at_last_report = now
            for span, stats in (("last report", recent), ("start", total)):
                self._logger.info("step %d, cache since the %s: %s", step, span, stats)
                for name, own in stats.tables.items():
                    self._logger.info("step %d, table %r since the %s: %s", step, name, span, own)
            if self._reporter is not None:
                self._reporter(CacheReport(step, recent, total))

    def _between(self, then: _Totals, now: _Totals) -> CacheStats:
        plan, calls = self._plan, now.calls - then.calls
        lines = (now.counters - then.counters)[plan.layout.position].tolist()
        tables = {}
        totals: Counter[str] = Counter()
        for number, line in enumerate(lines):
            if plan.layout.numbered(number).cached:
                requested, unique, misses, admitted, evictions, write_backs = line
                counts = {
                    "requested_ids": requested,
                    "unique_ids": unique,
                    "unique_misses": misses,
                    "no_slot": misses - admitted,
                    "evictions": evictions,
                    "write_backs": write_backs,
                    "bytes_moved": (admitted + write_backs) * plan.row_bytes[number],
                }
                tables[plan.tables[number].name] = CacheStats(calls, **counts)
                totals.update(counts)
        return CacheStats(calls, **totals, tables=tables)
