"""What an export costs in accuracy, measured without holding any table whole."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Batch, Dataset
from sharded_tbe.jobs.export.deltas import ids_by_feature
from sharded_tbe.jobs.metrics import ClickMetrics
from sharded_tbe.serving.files import Snapshot
from sharded_tbe.serving.quantize import dequantize


class HeldOut:
    """Held-out batches, and just the rows that they use, picked out as each table streams past."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._batches: list[Batch] = []
        used, rows = {name: [torch.arange(0)] for name in job.tables}, 0
        if job.export.eval_rows:
            with contextlib.closing(Dataset(job.data, job.feature_rows).batches("eval")) as batches:
                while rows < job.export.eval_rows and (batch := next(batches, None)):
                    self._batches.append(batch)
                    rows += batch.rows
                    for table, ids in ids_by_feature(job, batch):
                        used[table].append(ids.unique())
        self._ids = {name: torch.cat(used[name]).unique() for name in job.tables}
        self._rows = {
            name: torch.zeros(len(self._ids[name]), table.dim) for name, table in job.tables.items()
        }

    def take(self, table: str, ids: Tensor, rows: Tensor) -> None:
        """Keep those of a part's `rows` that the batches use. `ids` ascend."""
        ours, theirs = self._match(table, ids)
        self._rows[table][ours] = rows[theirs].float()

    def read(self, export: Snapshot) -> None:
        """Replace every row with what a lookup in `export` gives."""
        precision = export.manifest.precision
        for name, table in export.tables.items():
            self._rows[name].zero_()
            for ids, packed in export.parts(name) if self._batches else ():
                ours, theirs = self._match(name, ids)
                if len(ours):
                    self._rows[name][ours] = dequantize(packed[theirs], table.dim, precision)

    @torch.no_grad()
    def score(self, model: nn.Module) -> dict[str, float | None]:
        metrics = ClickMetrics()
        for batch in self._batches:
            pooled, starts = [], batch.offsets[:-1].view(-1, batch.rows)
            for (name, ids), offsets in zip(ids_by_feature(self._job, batch), starts, strict=True):
                local = torch.searchsorted(self._ids[name], ids)
                mode = self._job.tables[name].pooling
                pooled.append(
                    F.embedding_bag(local, self._rows[name], offsets - offsets[0], mode=mode)
                )
            metrics.update(model(batch.dense, torch.cat(pooled, 1)).reshape(-1), batch.labels)
        return metrics.compute()

    def _match(self, table: str, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The positions, among our ids and among `ids`, of those that are in both."""
        wanted = self._ids[table]
        low, high = torch.searchsorted(wanted, torch.stack([ids[0], ids[-1] + 1])).tolist()
        positions = torch.searchsorted(ids, wanted[low:high])
        found = ids[positions] == wanted[low:high]
        return torch.arange(low, high)[found], positions[found]
