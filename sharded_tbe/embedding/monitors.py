"""A logger for each instance, and counters that are read without stalling a step."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from sharded_tbe._util.log import InstanceLogger, report_steps
from sharded_tbe.kernels.lookup.bounds import Faults
from sharded_tbe.storage.buffers import Storage, gib
from sharded_tbe.storage.cache import RowCache
from sharded_tbe.storage.streams import Streams
from sharded_tbe.tables import BoundsCheck

__all__ = ["CacheReport", "CacheStats"]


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


class _Reading:
    """A copy of device counters, on its way to the host behind the work queued on `stream`."""

    def __init__(self, counters: torch.Tensor, stream: Any) -> None:
        self.values = torch.empty_like(counters, device="cpu", pin_memory=counters.is_cuda)
        self.event = None
        with torch.cuda.stream(stream):
            self.values.copy_(counters, non_blocking=True)
            if counters.is_cuda:
                self.event = stream.record_event()

    def arrived(self, wait: bool) -> bool:
        if self.event is not None and wait:
            self.event.synchronize()
        return self.event is None or self.event.query()


def log_tables(logger: InstanceLogger, storage: Storage) -> None:
    memory = storage.memory
    logger.info(
        "%d tables on %s: %s of device memory, %s of it a cache of %d slots; %s of host memory",
        len(storage.tables), storage.device, gib(memory.device_bytes), gib(memory.cache_bytes),
        memory.cache_slots, gib(memory.host_bytes),
    )  # fmt: skip
    for table, position in zip(storage.tables, storage.layout.position, strict=True):
        logger.info(
            "table %r: %d x %d, %s%s, %s",
            table.name, table.rows, table.dim, table.placement, ", frozen" * table.frozen,
            gib(table.rows * storage.row_bytes[position]),
        )  # fmt: skip


class CacheMonitor:
    def __init__(
        self,
        storage: Storage,
        cache: RowCache,
        streams: Streams,
        logger: InstanceLogger,
        interval: int,
        reporter: Callable[[CacheReport], object] | None,
    ) -> None:
        self.storage, self.cache, self.streams = storage, cache, streams
        self.logger, self.reporter = logger, reporter
        self.schedule = report_steps(interval)
        self.steps, self.due = 0, next(self.schedule)
        self.pending: deque[tuple[int, int, _Reading]] = deque()
        zeros = torch.zeros_like(cache.slots.counters, device="cpu")
        self.start = self.last = (0, zeros)  # calls and counters

    def _read(self) -> _Reading:
        return _Reading(self.cache.slots.counters, self.streams.prepare)

    def tick(self) -> None:
        self.steps += 1
        if self.steps == self.due:
            self.pending.append((self.steps, self.cache.calls, self._read()))
            self.due = next(self.schedule)
        self.deliver(wait=False)

    def deliver(self, wait: bool) -> None:
        while self.pending and self.pending[0][2].arrived(wait):
            step, calls, reading = self.pending.popleft()
            now = calls, reading.values
            report = CacheReport(step, self._since(self.last, now), self._since(self.start, now))
            self.last = now
            for span, stats in (("last report", report.recent), ("start", report.total)):
                self.logger.info("step %d, cache since the %s: %s", step, span, stats)
                for name, own in stats.tables.items():
                    self.logger.info("step %d, table %r since the %s: %s", step, name, span, own)
            if self.reporter is not None:
                self.reporter(report)

    def _now(self) -> tuple[int, torch.Tensor]:
        self.deliver(wait=True)
        reading = self._read()
        reading.arrived(wait=True)
        return self.cache.calls, reading.values

    def stats(self) -> CacheStats:
        return self._since(self.start, self._now())

    def reset(self) -> None:
        self.start = self.last = self._now()

    def _since(self, then: tuple[int, torch.Tensor], now: tuple[int, torch.Tensor]) -> CacheStats:
        storage, calls, lines = self.storage, now[0] - then[0], (now[1] - then[1]).tolist()
        counts = {}
        for table, position in zip(storage.tables, storage.layout.position, strict=True):
            if storage.layout.places[position].entry >= 0:
                requested, unique, misses, admitted, evicted, written = lines[position]
                moved = (admitted + written) * storage.row_bytes[position]
                no_slot = misses - admitted
                counts[table.name] = requested, unique, misses, no_slot, evicted, written, moved
        tables = {name: CacheStats(calls, *line) for name, line in counts.items()}
        totals: list[Any] = [sum(column) for column in zip(*counts.values(), strict=True)]
        return CacheStats(calls, *totals, tables=tables)  # type: ignore[misc]


class BoundsMonitor:
    """Logs bad ids and offsets when the kernels raise the alarm, or under `fatal` raises."""

    def __init__(self, storage: Storage, mode: BoundsCheck, logger: InstanceLogger) -> None:
        self.storage, self.fatal, self.logger = storage, mode == "fatal", logger
        self.on_gpu = storage.device.type == "cuda"
        counts = torch.zeros(len(storage.tables), 2, dtype=torch.int64, device=storage.device)
        alarm = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=self.on_gpu)
        self.faults, self.alarm = Faults(counts, alarm), alarm.numpy()
        self.seen = torch.zeros_like(counts, device="cpu")
        self.pending: _Reading | None = None
        self.steps = self.quiet_until = self.warnings = 0

    def tick(self) -> None:
        self.steps += 1
        if self.fatal:
            if messages := self._news(self.faults.counts.cpu()):
                raise IndexError("; ".join(messages))
            return
        if self.pending is None and self.alarm[0] and self.steps >= self.quiet_until:
            self.alarm[0] = 0
            stream = torch.cuda.current_stream(self.storage.device) if self.on_gpu else None
            self.pending = _Reading(self.faults.counts, stream)
        if self.pending is not None and self.pending.arrived(wait=False):
            self._warn(self.pending.values)

    def totals(self) -> dict[str, int]:
        self._warn(self.faults.counts.cpu())
        sums = self.seen.sum(1)[self.storage.layout.position].tolist()
        return {table.name: n for table, n in zip(self.storage.tables, sums, strict=True) if n}

    def _warn(self, counts: torch.Tensor) -> None:
        self.pending = None
        if messages := self._news(counts):
            for message in messages:
                self.logger.warning("%s (bad ids read row 0; bad offsets are clamped)", message)
            # Data that is always bad is reported ever more rarely.
            self.warnings += 1
            self.quiet_until = self.steps + 2 ** min(self.warnings - 8, 12)

    def _news(self, counts: torch.Tensor) -> list[str]:
        new, self.seen = (counts - self.seen).tolist(), counts.clone()
        messages = []
        for place, (ids, offsets) in zip(self.storage.layout.places, new, strict=True):
            table = f"table {self.storage.tables[place.number].name!r}"
            if ids:
                messages.append(f"{table}: {ids} ids are outside its {place.rows} rows")
            if offsets:
                messages.append(f"{table}: {offsets} bags have offsets out of order or range")
        return messages
