"""What an export costs in accuracy, measured without holding any table whole."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Batch
from sharded_tbe.jobs.data.job import JobData
from sharded_tbe.jobs.export.contents import used_rows
from sharded_tbe.jobs.metrics import ClickMetrics, Metrics
from sharded_tbe.jobs.models.forward import DenseForward
from sharded_tbe.serving.files import Snapshot
from sharded_tbe.serving.quantize import dequantize


class HeldOutSample:
    """Held-out batches, and just the rows that they use, picked out as each table streams past."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._forward = DenseForward(job, torch.device("cpu"))
        self._batches = _read_batches(job)
        used = {name: [torch.arange(0)] for name in job.tables}
        for batch in self._batches:
            for table, ids in used_rows(job, batch):
                used[table].append(ids.unique())
        # For each table, the ascending ids that the batches use, and a row for each of them.
        self._ids = {name: torch.cat(used[name]).unique() for name in job.tables}
        self._rows = {
            name: torch.zeros(len(self._ids[name]), table.dim) for name, table in job.tables.items()
        }

    def take(self, table: str, ids: Tensor, rows: Tensor) -> None:
        """Keep those of a part's `rows` that the batches use. `ids` ascend."""
        in_sample, in_part = self._match(table, ids)
        self._rows[table][in_sample] = rows[in_part].float()

    def read(self, export: Snapshot) -> None:
        """Replace every row with what a lookup in `export` gives."""
        if not self._batches:
            return
        precision = export.manifest.precision
        for name, table in export.tables.items():
            self._rows[name].zero_()
            for ids, packed in export.parts(name):
                in_sample, in_part = self._match(name, ids)
                if len(in_sample):
                    self._rows[name][in_sample] = dequantize(packed[in_part], table.dim, precision)

    @torch.no_grad()
    def score(self, model: nn.Module) -> Metrics:
        metrics = ClickMetrics()
        for batch in self._batches:
            logits = self._forward(model, batch.dense, batch.lengths, self._sums(batch))
            metrics.update(logits, batch.labels)
        return metrics.compute()

    def _sums(self, batch: Batch) -> Tensor:
        """The sum of each bag's rows, as `[B, sum of dims]`."""
        sums = []
        bag_starts = batch.offsets[:-1].view(-1, batch.rows)  # [features, B]
        for (table, ids), starts in zip(used_rows(self._job, batch), bag_starts, strict=True):
            positions = torch.searchsorted(self._ids[table], ids)
            offsets = starts - starts[0]
            sums.append(F.embedding_bag(positions, self._rows[table], offsets, mode="sum"))
        return torch.cat(sums, 1)

    def _match(self, table: str, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The positions, among the sample's ids and among `ids`, of those that are in both."""
        wanted = self._ids[table]
        low, high = torch.searchsorted(wanted, torch.stack([ids[0], ids[-1] + 1])).tolist()
        positions = torch.searchsorted(ids, wanted[low:high])
        found = ids[positions] == wanted[low:high]
        return torch.arange(low, high)[found], positions[found]


def _read_batches(job: Job) -> list[Batch]:
    """The first held-out batches, until they make `export.eval_rows` rows."""
    if not job.export.eval_rows:
        return []
    taken, rows = [], 0
    with contextlib.closing(JobData(job).batches("eval")) as batches:
        for batch in batches:
            taken.append(batch)
            rows += batch.rows
            if rows >= job.export.eval_rows:
                break
    return taken
