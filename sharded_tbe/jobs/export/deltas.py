"""The deltas that a job writes as it trains."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from sharded_tbe._util.ranks import on_first_rank, together
from sharded_tbe.checkpoint import TableShard
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Batch
from sharded_tbe.jobs.divergence import check_dense_model
from sharded_tbe.jobs.export.contents import SavedVersion, TrainedOn, job_manifest, used_rows
from sharded_tbe.jobs.ranks import Ranks
from sharded_tbe.serving import files
from sharded_tbe.serving.files import Snapshot
from sharded_tbe.serving.manifest import StoredTable, Version

LOWEST_INT32 = torch.iinfo(torch.int32).min


class DeltaWriter:
    """Names the versions of a job's weights, and writes the rows that differ between them.

    Every checkpoint falls on a version, so an export joins the chain of deltas there and no list
    of changed rows needs saving. `saved_version` is what `end_version` returned for the checkpoint
    that the job goes on from, or empty. All ranks must make the same calls.
    """

    def __init__(
        self, job: Job, ranks: Ranks, shards: list[TableShard], model: nn.Module, saved_version: str
    ) -> None:
        self._job, self._ranks, self._model = job, ranks, model
        self._shards = shards
        self._trained_on = TrainedOn.of(job)
        self._folder = job.output_dir / "deltas"
        self._writes_deltas = job.export.delta_every is not None
        # A flag for each row that this rank's batches have used since the last version.
        self._changed = {
            name: torch.zeros(table.rows, dtype=torch.uint8)
            for name, table in job.tables.items()
            if self._writes_deltas
        }
        if saved_version:
            saved = SavedVersion.model_validate_json(saved_version).version
            self._version = on_first_rank(lambda: self._follow_deltas(saved), ranks.group)
            self._weights_differ = self._version != saved
        else:
            self._version = on_first_rank(Version.start, ranks.group)
            self._weights_differ = False

    def observe(self, batch: Batch) -> None:
        """Note a batch, in host memory, as it is trained."""
        self._weights_differ = True
        if not self._writes_deltas:
            return
        for table, ids in used_rows(self._job, batch):
            if not self._job.tables[table].frozen:
                self._changed[table].index_fill_(0, ids, 1)

    def end_version(self, step: int) -> str:
        """Give the present weights a version. Returns what a checkpoint of them must keep."""
        if self._weights_differ:
            version = on_first_rank(lambda: self._version.next(step), self._ranks.group)
            if self._writes_deltas:
                self._write(version)
            self._version, self._weights_differ = version, False
        return SavedVersion.of(self._version, self._trained_on).model_dump_json()

    def _follow_deltas(self, version: Version) -> Version:
        """The last version that deltas lead to from `version`. Their rows count as changed.

        Servers may have applied deltas that a crashed run wrote after its last checkpoint. So
        those stay, and the next delta follows them and holds their rows again.
        """
        if not self._writes_deltas or not self._folder.is_dir():
            return version
        for delta in map(Snapshot, files.deltas_after(self._folder, version)):
            if delta.manifest.parent == version:
                version = delta.manifest.version
                for name in self._changed.keys() & delta.tables.keys():
                    self._changed[name][delta.ids(name)] = 1
        return version

    def _write(self, version: Version) -> None:
        # The rows are checked as they are quantized.
        with together(self._ranks.group):
            check_dense_model(self._model, version.step)
        manifest = job_manifest(self._job, self._trained_on, version, parent=self._version)
        chunks = [self._changed_rows(table) for table in manifest.tables]
        with together(self._ranks.group):
            try:
                if self._ranks.is_first:
                    path = self._folder / files.delta_name(version)
                    files.write(path, manifest, chunks, self._model.state_dict())
            finally:
                # Making a chunk is a collective, so every rank makes all of them, even the first
                # rank after its write has failed.
                for _ in itertools.chain.from_iterable(chunks):
                    pass

    def _changed_rows(self, table: StoredTable) -> Iterator[tuple[Tensor, Tensor]]:
        """The ids and the values of the rows that changed on any rank, a part at a time."""
        flags = self._changed[table.name]
        changed = self._ranks.maximum(flags).nonzero().flatten()
        flags.zero_()
        own_shards = [shard for shard in self._shards if shard.name == table.name]
        for start in range(0, len(changed), table.part_rows):
            ids = changed[start : start + table.part_rows]
            yield ids, self._gather_rows(ids, table.dim, own_shards)

    def _gather_rows(self, ids: Tensor, dim: int, shards: list[TableShard]) -> Tensor:
        """The rows `ids` in fp32, put together from every rank's shards of one table."""
        # A rank sends the lowest bit pattern for what it does not hold, so that the maximum over
        # the ranks is exactly the owner's value.
        bits = torch.full((len(ids), dim), LOWEST_INT32, dtype=torch.int32)
        for shard in shards:
            height, width = shard.weight.shape
            local_ids = ids - shard.row_offset
            held = (local_ids >= 0) & (local_ids < height)
            values = shard.read_rows(local_ids[held]).float().cpu()
            bits[held, shard.column_offset : shard.column_offset + width] = values.view(torch.int32)
        return self._ranks.maximum(bits).view(torch.float32)
