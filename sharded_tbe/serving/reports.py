"""A lookup's counters, and their lines in its log."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_tbe._util.log import report_steps


@dataclass(frozen=True)
class LookupStats:
    """FBGEMM's cache counters. A conflict miss found no slot and was read in host memory."""

    calls: int
    requested_ids: int
    unique_ids: int
    unique_misses: int
    conflict_unique_misses: int
    conflict_misses: int

    def __str__(self) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in vars(self).items())


COUNTERS = len(fields(LookupStats))


class _PendingReport(NamedTuple):
    """The cache's counters and then each feature's errors, on their way to the host."""

    calls: int
    values: Tensor
    copied: torch.cuda.Event | None

    def has_arrived(self) -> bool:
        return self.copied is None or self.copied.query()


class Reports:
    """Counts bad input on the device, and logs it and the cache's counters without waiting."""

    def __init__(
        self, logger: logging.LoggerAdapter, tables: Sequence[str], first: int, device: torch.device
    ) -> None:
        """`tables` names each feature's table."""
        self._logger, self._tables = logger, tables
        self._errors = torch.zeros(len(tables), dtype=torch.int64, device=device)
        self._schedule = report_steps(first)
        self._calls, self._due = 0, next(self._schedule)
        self._pending: deque[_PendingReport] = deque()
        self._logged_counters = [0] * COUNTERS
        self._logged_errors: dict[str, int] = {}

    def count(self, bad_ids: Tensor, bad_offsets: Tensor, bounds: Tensor) -> Tensor:
        """Add the flags of one request to the totals, and return its count for each feature."""
        before = bounds.new_zeros(len(bad_ids) + 1)
        torch.cumsum(bad_ids, 0, dtype=before.dtype, out=before[1:])
        ends = bad_offsets[1:].view(len(self._tables), -1).sum(1)
        errors = before.index_select(0, bounds).diff() + ends
        errors[:1].add_(bad_offsets[:1])
        self._errors += errors
        return errors

    def by_table(self, errors: Tensor | None = None) -> dict[str, int]:
        """Counts for each feature, by default the totals, summed by table and without zeros."""
        found: dict[str, int] = {}
        counts = (self._errors if errors is None else errors).tolist()
        for table, count in zip(self._tables, counts, strict=True):
            if count:
                found[table] = found.get(table, 0) + count
        return found

    def after_call(self, counters: Tensor) -> None:
        self._calls += 1
        if self._calls == self._due:
            self._due = next(self._schedule)
            values = torch.cat([counters, self._errors]).to("cpu", non_blocking=True)
            stream = torch.cuda.current_stream(counters.device) if counters.is_cuda else None
            copied = stream.record_event() if stream else None
            self._pending.append(_PendingReport(self._calls, values, copied))
        self.log_arrived()

    def log_arrived(self) -> None:
        while self._pending and self._pending[0].has_arrived():
            calls, values, _ = self._pending.popleft()
            total, errors = values[:COUNTERS].tolist(), self.by_table(values[COUNTERS:])
            recent = [now - then for now, then in zip(total, self._logged_counters, strict=True)]
            if LookupStats(*total).calls:
                self._logger.info(
                    "lookup %d, since the last report: %s", calls, LookupStats(*recent)
                )
                self._logger.info("lookup %d, since the start: %s", calls, LookupStats(*total))
            for table, count in errors.items():
                if count != self._logged_errors.get(table):
                    self._logger.warning(
                        "lookup %d: table %r has had %d bad ids or offsets", calls, table, count
                    )
            self._logged_counters, self._logged_errors = total, errors

    def counters_were_reset(self) -> None:
        self._pending.clear()
        self._logged_counters = [0] * COUNTERS
