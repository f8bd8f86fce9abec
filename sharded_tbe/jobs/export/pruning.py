"""Which rows an export keeps."""

from pathlib import Path

import torch
from torch import Tensor

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data.job import JobData
from sharded_tbe.jobs.export.contents import used_rows
from sharded_tbe.jobs.export.display import with_progress
from sharded_tbe.serving.files import Snapshot


def kept_rows(job: Job) -> dict[str, Tensor] | None:
    """A flag for every row of every table, or None if no row is pruned."""
    if job.export.remapping_from:
        return _rows_in_export(job, job.export.remapping_from)
    if job.export.min_uses:
        return _rows_used_often(job, job.export.min_uses)
    return None


def _rows_in_export(job: Job, path: Path) -> dict[str, Tensor]:
    earlier = Snapshot.of_export(path)
    kept = {}
    for name, table in job.tables.items():
        if name not in earlier.tables or earlier.tables[name].rows != table.rows:
            raise InvalidValueError(
                f"export.remapping_from: {earlier.path} has no table {name!r} of "
                f"{table.rows:,} rows"
            )
        kept[name] = torch.zeros(table.rows, dtype=torch.bool)
        for ids, _ in earlier.parts(name):
            kept[name][ids] = True
    return kept


def _rows_used_often(job: Job, min_uses: int) -> dict[str, Tensor]:
    # A count stops at `min_uses`, so that it fits in a byte.
    uses = {name: torch.zeros(table.rows, dtype=torch.uint8) for name, table in job.tables.items()}
    batches = JobData(job).batches("train")
    for batch in with_progress(batches, "Counting uses"):
        for name, used in used_rows(job, batch):
            ids, counts = used.unique(return_counts=True)
            uses[name][ids] = (uses[name][ids] + counts).clamp(max=min_uses).byte()
    # The counts become flags in place, because they may take much of the memory.
    return {name: counts.eq_(min_uses).view(torch.bool) for name, counts in uses.items()}
