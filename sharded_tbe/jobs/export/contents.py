"""What a job's exports and deltas have in common."""

from collections.abc import Iterator

from torch import Tensor

from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Batch
from sharded_tbe.jobs.data.batch import ids_by_feature
from sharded_tbe.serving.manifest import Manifest, StoredTable, Version


def job_manifest(job: Job, version: Version, parent: Version | None = None) -> Manifest:
    """The manifest of a job's export or delta, before any rows are written."""
    tables = [
        StoredTable(name=name, rows=table.rows, dim=table.dim, pooling=table.pooling)
        for name, table in job.tables.items()
    ]
    return Manifest(
        version=version,
        parent=parent,
        precision=job.export.precision,
        features=list(job.features.items()),
        tables=tables,
    )


def used_rows(job: Job, batch: Batch) -> Iterator[tuple[str, Tensor]]:
    """For each feature, the name of its table and its ids in `batch`."""
    return zip(job.features.values(), ids_by_feature(batch), strict=True)
