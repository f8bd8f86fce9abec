"""A lookup's counters, and their lines in its log."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_tbe._util.log import report_steps
from sharded_tbe.embedding.readings import Reading


@dataclass(frozen=True)
class LookupStats:
    """The cache's counters, which are zero without a table in host memory.

    Distinct ids are counted for each admission, which is one large request or several small ones.
    `conflict_unique_misses` are the misses that got no slot, and `conflict_misses` all the ids
    whose rows were read in host memory.
    """

    calls: int
    requested_ids: int
    unique_ids: int
    unique_misses: int
    conflict_unique_misses: int
    conflict_misses: int

    def __str__(self) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in vars(self).items())


COUNTERS = len(fields(LookupStats))


class _DueReport(NamedTuple):
    """The cache's counters and then each feature's errors, on their way to the host."""

    calls: int
    reading: Reading


class Reports:
    """Reads a store's `faults` and `counters`, and logs them on a schedule without waiting.

    `tables` names each feature's table.
    """

    def __init__(
        self,
        logger: logging.LoggerAdapter,
        tables: Sequence[str],
        first_report: int,
        faults: Tensor,
        counters: Callable[[], Tensor],
    ) -> None:
        self._logger, self._tables = logger, tables
        self._faults, self._counters = faults, counters
        self._schedule = report_steps(first_report)
        self._calls, self._next_report = 0, next(self._schedule)
        self._due: deque[_DueReport] = deque()
        self._at_start = self._at_last_report = torch.zeros(COUNTERS, device="cpu").long()
        self._logged_errors: dict[str, int] = {}
        self._raised_errors: Counter[str] = Counter()

    def after_call(self) -> None:
        self._calls += 1
        if self._calls == self._next_report:
            self._next_report = next(self._schedule)
            values = torch.cat([self._counters(), self._faults.sum(1)])
            stream = torch.cuda.current_stream(values.device) if values.is_cuda else None
            self._due.append(_DueReport(self._calls, Reading(values, stream)))
        self._log_arrived()

    def stats(self) -> LookupStats:
        return _between(self._at_start, self._now())

    def reset(self) -> None:
        self._at_start = self._at_last_report = self._now()

    def errors(self) -> dict[str, int]:
        return self._by_table(self._faults.sum(1))

    def new_errors(self) -> dict[str, int]:
        """Those since the last call."""
        before, self._raised_errors = self._raised_errors, Counter(self.errors())
        return self._raised_errors - before

    def _now(self) -> Tensor:
        counters = self._counters().cpu()
        self._log_arrived()
        return counters

    def _by_table(self, of_features: Tensor) -> dict[str, int]:
        found: Counter[str] = Counter()
        for table, count in zip(self._tables, of_features.tolist(), strict=True):
            found[table] += count
        return dict(+found)

    def _log_arrived(self) -> None:
        while self._due and self._due[0].reading.has_arrived():
            calls, reading = self._due.popleft()
            now, errors = reading.values[:COUNTERS], self._by_table(reading.values[COUNTERS:])
            if now.any():
                for span, then in ("last report", self._at_last_report), ("start", self._at_start):
                    self._logger.info(
                        "lookup %d, since the %s: %s", calls, span, _between(then, now)
                    )
            for table, count in errors.items():
                if count != self._logged_errors.get(table):
                    self._logger.warning(
                        "lookup %d: table %r has had %d bad ids or offsets", calls, table, count
                    )
            self._at_last_report, self._logged_errors = now, errors


def _between(then: Tensor, now: Tensor) -> LookupStats:
    return LookupStats(*(now - then).tolist())
