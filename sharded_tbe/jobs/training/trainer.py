"""A job's model and its optimizers: one batch forward, backward, or scored."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Batch
from sharded_tbe.jobs.engines.base import Engine, derive_seed
from sharded_tbe.jobs.metrics import ClickMetrics
from sharded_tbe.jobs.ranks import Ranks


class Ready(NamedTuple):
    """A batch as it was read and on the device, and the engine's work on its ids."""

    host: Batch
    batch: Batch
    prepared: Any


class Trainer:
    def __init__(self, job: Job, model: nn.Module, engine: Engine, ranks: Ranks) -> None:
        self.job, self.engine, self.ranks = job, engine, ranks
        device = ranks.device
        self.model = model.to(device)
        self.optimizer = job.optimizer.dense.build(list(model.parameters()))
        self._replicas = nn.parallel.DistributedDataParallel(model) if ranks.size > 1 else model
        self._generators = [torch.default_generator]
        self._stream = None
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
            self._stream = torch.cuda.Stream(device, priority=-1)
            torch.backends.cuda.matmul.allow_tf32 = job.train.precision == "tf32"
        # Engines only sum, so that one module and one cache serve tables of both poolings.
        means = torch.tensor([job.tables[t].pooling == "mean" for t in job.features.values()])
        dims = torch.tensor(list(job.feature_dims.values()))
        self._means = means[:, None].to(device) if means.any() else None
        self._column_features = torch.repeat_interleave(dims).to(device)

    def ahead(self, batches: Iterable[Batch]) -> Iterator[Ready]:
        """Yield each batch once the next `train.prefetch` are on their way, on a side stream."""
        depth, stream = self.job.train.prefetch, self._stream
        queue: collections.deque[tuple[Ready, Any]] = collections.deque()

        def take() -> Ready:
            ready, event = queue.popleft()
            if event is not None:
                torch.cuda.current_stream().wait_event(event)
                ready.batch.record_stream(torch.cuda.current_stream())
            return ready

        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())
        for host in batches:
            with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
                batch = host.to(self.ranks.device, non_blocking=True)
                prepared = self.engine.prepare(batch, prefetch=depth > 0)
            event = None if stream is None else stream.record_event()
            queue.append((Ready(host, batch, prepared), event))
            del batch, prepared
            if len(queue) > depth:
                yield take()
        while queue:
            yield take()

    def begin_step(self, step: int) -> None:
        """Set what depends on the update's number alone, so that a resumed job repeats it."""
        config = self.job.optimizer
        factor = config.schedule.factor(step)
        self.engine.set_learning_rate(config.tables.lr * factor)
        for group in self.optimizer.param_groups:
            group["lr"] = config.dense.lr * factor
        for generator in self._generators:  # for dropout in a user's model
            generator.manual_seed(derive_seed(self.job.seed, step, self.ranks.rank))

    def backward(self, ready: Ready) -> Tensor:
        """Add a batch's gradients to the step, and return this rank's summed loss."""
        logits = self._logits(self._replicas, ready)
        labels = ready.batch.labels[: len(logits)]
        loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        # Every row weighs the same, in a short batch too. DDP and TorchRec average over ranks.
        rows = self.job.data.batch_size * self.job.train.accumulate
        (loss * (self.ranks.size / rows)).backward()
        return loss.detach()

    def finish_step(self) -> None:
        for module in self.engine.modules:
            if module.pending_gradients:
                module.apply_gradients()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float | None]:
        metrics = ClickMetrics()
        self.model.eval()
        for ready in self.ahead(itertools.islice(batches, self.job.train.eval_batches)):
            logits = self._logits(self.model, ready)
            metrics.update(logits, ready.host.labels[: len(logits)])
        self.model.train()
        return metrics.compute(self.ranks)

    def _logits(self, model: nn.Module, ready: Ready) -> Tensor:
        batch, pooled = ready.batch, self.engine.lookup(ready.prepared)
        if self._means is not None:
            lengths = batch.lengths.view(len(self._means), -1).clamp(min=1)
            pooled = pooled / torch.where(self._means, lengths, 1).T[:, self._column_features]
        dense = batch.dense
        if batch.rows < len(dense):  # the rest is padding
            dense, pooled = dense[: batch.rows], pooled[: batch.rows]
        autocast = self.job.train.precision == "bfloat16"
        with torch.autocast(dense.device.type, torch.bfloat16, enabled=autocast):
            logits = model(dense, pooled)
        if not isinstance(logits, Tensor) or logits.shape not in ((batch.rows,), (batch.rows, 1)):
            got = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else type(logits)
            raise ValueError(
                f"model.type: {self.job.model.type} must return one logit for each of a batch's "
                f"{batch.rows} rows, not {got}"
            )
        return logits.flatten().float()
