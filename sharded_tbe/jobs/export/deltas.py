"""The deltas that a job writes as it trains."""

from collections import deque
from collections.abc import Iterator
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Batch
from sharded_tbe.jobs.engines.base import Engine, Shard
from sharded_tbe.jobs.ranks import Ranks
from sharded_tbe.serving import files
from sharded_tbe.serving.files import Manifest, Snapshot, StoredTable, Version


def outline(job: Job, version: Version, parent: Version | None = None) -> Manifest:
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


def ids_by_feature(job: Job, batch: Batch) -> Iterator[tuple[str, Tensor]]:
    """Each feature's table, and its ids in `batch`."""
    bounds = batch.offsets[:: len(batch.labels)]
    return zip(job.features.values(), batch.indices.split(bounds.diff().tolist()), strict=True)


class DeltaWriter:
    """Names the versions of a job's weights, and writes the rows that differ between them.

    Every checkpoint falls on a version, so an export joins the chain of deltas there and no list
    of changed rows needs saving. All ranks must make the same calls.
    """

    def __init__(self, job: Job, ranks: Ranks, engine: Engine, model: nn.Module) -> None:
        self._job, self._ranks, self._engine, self._model = job, ranks, engine, model
        self._folder = job.output_dir / "deltas"
        self._version = ranks.gather(Version.start())[0]
        self._moved = False  # whether the weights may differ from `_version`
        self._changed = {
            name: torch.zeros(table.rows, dtype=torch.uint8)
            for name, table in job.tables.items()
            if job.export.delta_every
        }

    def observe(self, batch: Batch) -> None:
        """Note a batch, in host memory, as it is trained."""
        self._moved = True
        for table, ids in ids_by_feature(self._job, batch) if self._changed else ():
            if not self._job.tables[table].frozen:
                self._changed[table].index_fill_(0, ids, 1)

    def after_step(self, step: int) -> None:
        if self._job.export.delta_every and step % self._job.export.delta_every == 0:
            self.cut(step)

    def cut(self, step: int) -> str:
        """End a version here. Returns what a checkpoint of these weights must keep."""
        if self._moved:
            version = self._ranks.gather(self._version.next(step))[0]
            if self._job.export.delta_every:
                self._write(version)
            self._version, self._moved = version, False
        return self._version.model_dump_json()

    def resume(self, saved: str) -> None:
        """Continue from a checkpoint, given what `cut` returned for it.

        Servers may have applied deltas that a crashed run wrote after that checkpoint. So those
        stay, and the next delta follows them and holds their rows again.
        """
        version = Version.model_validate_json(saved)
        with self._ranks.together():
            if self._ranks.rank == 0 and self._job.export.delta_every and self._folder.is_dir():
                for delta in map(Snapshot, files.deltas_after(self._folder, version)):
                    if delta.manifest.parent == version:
                        version = delta.manifest.version
                        for name in self._changed.keys() & delta.tables.keys():
                            self._changed[name][delta.ids(name)] = 1
        self._version = self._ranks.gather(version)[0]
        self._moved = self._version != Version.model_validate_json(saved)

    def _write(self, version: Version) -> None:
        shards = self._engine.shards()
        manifest = outline(self._job, version, self._version)
        chunks = [self._rows(table, shards) for table in manifest.tables]
        with self._ranks.together():
            try:
                if self._ranks.rank == 0:
                    path = self._folder / files.delta_name(version)
                    files.write(path, manifest, chunks, self._model.state_dict())
            finally:
                deque(chain(*chunks), maxlen=0)  # every rank joins every collective

    def _rows(self, table: StoredTable, shards: list[Shard]) -> Iterator[tuple[Tensor, Tensor]]:
        """The table's changed rows, put together from every rank's shards, a part at a time."""
        changed = self._changed[table.name]
        all_ids = self._largest(changed).nonzero().flatten()
        changed.zero_()
        for ids in all_ids.split(table.part_rows) if len(all_ids) else ():
            # Bit patterns, from the lowest, so that the maximum is exactly the owner's value.
            bits = torch.full((len(ids), table.dim), -(2**31), dtype=torch.int32)
            for name, row, column, weights in shards:
                if name == table.name:
                    mine = (ids >= row) & (ids < row + len(weights))
                    values = weights.detach()[ids[mine] - row].float().cpu()
                    bits[mine, column : column + values.shape[1]] = values.view(torch.int32)
            yield ids, self._largest(bits).view(torch.float32)

    def _largest(self, values: Tensor) -> Tensor:
        if self._ranks.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, group=self._ranks.group)
        return values
