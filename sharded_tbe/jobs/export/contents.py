"""What a job's exports and deltas have in common."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from torch import Tensor

from sharded_tbe.features.recipe import SourceKind
from sharded_tbe.jobs.config.data import DataConfig
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Batch
from sharded_tbe.jobs.data.batch import ids_by_feature
from sharded_tbe.jobs.data.recipes import recipe_for
from sharded_tbe.serving.manifest import Manifest, StoredTable, TrainingFiles, Version


class SavedVersion(Version, frozen=True):
    """What a checkpoint keeps for its export: the version, and what the settings leave open."""

    source_kind: SourceKind | None = None  # The first release did not record it.

    @classmethod
    def of(cls, version: Version, source_kind: SourceKind) -> Self:
        return cls(**version.model_dump(), source_kind=source_kind)

    @property
    def version(self) -> Version:
        return Version(**self.model_dump(exclude={"source_kind"}))


class TrainedOn(NamedTuple):
    """The `data` section that trained some weights, and the kind of source that it named."""

    data: DataConfig
    kind: SourceKind


def job_manifest(
    job: Job, trained_on: TrainedOn, version: Version, parent: Version | None = None
) -> Manifest:
    """The manifest of a job's export or delta, before any rows are written."""
    tables = [
        StoredTable(name=name, rows=table.rows, dim=table.dim, pooling=table.pooling)
        for name, table in job.tables.items()
    ]
    data = trained_on.data
    return Manifest(
        version=version,
        parent=parent,
        precision=job.export.precision,
        features=list(job.features.items()),
        tables=tables,
        recipe=recipe_for(trained_on.kind, data, job.feature_rows),
        dense_model=job.model.description,
        training_files=TrainingFiles(
            kind=trained_on.kind, **data.model_dump(include=set(TrainingFiles.model_fields))
        ),
    )


def used_rows(job: Job, batch: Batch) -> Iterator[tuple[str, Tensor]]:
    """For each feature, the name of its table and its ids in `batch`."""
    return zip(job.features.values(), ids_by_feature(batch), strict=True)
