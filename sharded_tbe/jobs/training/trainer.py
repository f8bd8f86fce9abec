"""A job's model and its optimizers: one batch forward, backward, or scored."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sharded_tbe._util.ranks import together
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.data import Batch
from sharded_tbe.jobs.engines.base import Engine
from sharded_tbe.jobs.metrics import Metrics
from sharded_tbe.jobs.models.forward import evaluating
from sharded_tbe.jobs.ranks import Ranks
from sharded_tbe.jobs.training.dense import DenseTrainer
from sharded_tbe.jobs.training.seeding import derive_seed

HIGH_PRIORITY = -1  # CUDA runs the work of a stream with a lower number first.


class PrefetchedBatch(NamedTuple):
    """A batch as it was read, its stripes on the device, and the engine's work on its ids."""

    on_host: Batch
    on_device: Batch
    prepared: Any
    # On a GPU, the side stream has made the copy and done that work once this has happened.
    event: torch.cuda.Event | None


class Trainer:
    """Trains the dense model and an engine's tables on one rank.

    A step is `begin_step`, then `backward` for each of its batches, then `finish_step`.
    """

    def __init__(
        self, job: Job, model: nn.Module, engine: Engine, ranks: Ranks, prefetch: int
    ) -> None:
        self._prefetch = prefetch
        self.job, self.engine, self.ranks = job, engine, ranks
        device = ranks.device
        self.dense = DenseTrainer(job, model, ranks)
        with together(ranks.group):
            _ = self.dense.objective.catalog  # This checks its files before any training.
        self.model, self.optimizer = self.dense.model, self.dense.optimizer
        self._generators = [torch.default_generator]
        self._side_stream = None
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
            self._side_stream = torch.cuda.Stream(device, priority=HIGH_PRIORITY)
            torch.backends.cuda.matmul.allow_tf32 = job.train.precision == "tf32"

    def prefetched(self, batches: Iterable[Batch]) -> Iterator[PrefetchedBatch]:
        """Yield each batch once the next `prefetch` are on their way, on a side stream."""
        queue: collections.deque[PrefetchedBatch] = collections.deque()
        if self._side_stream is not None:
            self._side_stream.wait_stream(torch.cuda.current_stream())
        for batch in batches:
            queue.append(self._start(batch))
            if len(queue) > self._prefetch:
                yield _awaited(queue.popleft())
        while queue:
            yield _awaited(queue.popleft())

    def begin_step(self, step: int) -> None:
        """Set what depends on the update's number alone, so that a resumed job repeats it."""
        config = self.job.optimizer
        factor = config.schedule.factor(step)
        self.engine.scale_learning_rates(factor)
        self.dense.set_learning_rate(config.dense.lr * factor)
        # A user's model may draw random numbers, as dropout does.
        for generator in self._generators:
            generator.manual_seed(derive_seed(self.job.seed, step, self.ranks.rank))

    def backward(self, batch: PrefetchedBatch) -> Tensor:
        """Add a batch's gradients to the step, and return this rank's summed loss."""
        sums = self.engine.lookup(batch.prepared)
        loss, of_sums, _ = self.dense.backward(batch.on_device, sums)
        if sums.requires_grad and of_sums is not None:
            # Waking autograd's thread, and being woken by it, is slow while readers fill the cores.
            with torch.autograd.set_multithreading_enabled(False):
                sums.backward(of_sums)
        return loss

    def finish_step(self) -> None:
        # The job's last step may have fewer batches than the tables wait for.
        for module in self.engine.modules:
            if module.pending_gradients:
                module.apply_gradients()
        self.dense.finish_step()

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        batches = itertools.islice(batches, self.job.train.eval_batches)
        # In eval mode, dynamic tables admit no ids.
        with evaluating(self.model), evaluating(nn.ModuleList(self.engine.modules)):
            return self.dense.objective.evaluate(batches, self._looked_up, self.dense.pair)

    def _looked_up(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Tensor]]:
        for batch in self.prefetched(batches):
            yield batch.on_device, self.engine.lookup(batch.prepared)

    def _start(self, batch: Batch) -> PrefetchedBatch:
        self.dense.objective.pairing.check(batch)
        stream = self._side_stream
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            on_device = self.engine.stripes.arrange(batch.to(self.ranks.device, non_blocking=True))
            prepared = self.engine.prepare(batch, on_device, prefetch=self._prefetch > 0)
        event = None if stream is None else stream.record_event()
        return PrefetchedBatch(batch, on_device, prepared, event)


def _awaited(batch: PrefetchedBatch) -> PrefetchedBatch:
    """`batch`, made safe to use on the current stream."""
    if batch.event is not None:
        torch.cuda.current_stream().wait_event(batch.event)
        batch.on_device.record_stream(torch.cuda.current_stream())
    return batch
