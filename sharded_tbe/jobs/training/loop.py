"""The one train loop, for every engine."""

import contextlib
import itertools
import signal
import time
from collections.abc import Generator
from typing import Any

from sharded_tbe._util.ranks import on_first_rank, together
from sharded_tbe.jobs import output
from sharded_tbe.jobs.data import Batch
from sharded_tbe.jobs.data.dataset import Split
from sharded_tbe.jobs.data.job import JobData
from sharded_tbe.jobs.export.deltas import DeltaWriter
from sharded_tbe.jobs.metrics import Metrics
from sharded_tbe.jobs.signals import StopRequests
from sharded_tbe.jobs.training import resume, saving
from sharded_tbe.jobs.training.reporting import Reporter
from sharded_tbe.jobs.training.resume import Progress
from sharded_tbe.jobs.training.statistics import TrainingStatistics
from sharded_tbe.jobs.training.stopping import Stopping
from sharded_tbe.jobs.training.trainer import Trainer


class TrainLoop:
    """A job's steps, and the reports, evaluations and checkpoints that fall between them.

    It goes on from `progress`, which it keeps up to date. Every rank runs one.
    """

    def __init__(
        self,
        trainer: Trainer,
        dataset: JobData,
        reporter: Reporter,
        progress: Progress,
        stop_requests: StopRequests,
    ) -> None:
        self._trainer, self._job, self._ranks = trainer, trainer.job, trainer.ranks
        self._dataset = dataset
        self._reporter = reporter
        self._progress = progress
        self._stopping = Stopping(self._ranks, stop_requests)
        self._deltas = DeltaWriter(
            self._job, self._ranks, trainer.engine.shards(), trainer.model, progress.version
        )
        self._first_step = progress.step
        self._saved_step = progress.step
        self._evaluated_step: int | None = None
        self._metrics: Metrics = {}
        self._warned_of_slow_save = False
        self._statistics = TrainingStatistics(trainer)

    def run(self) -> dict[str, Any] | signal.Signals:
        """Train and evaluate. Returns the job's results, or the signal that stopped it."""
        self._say_notices()
        with contextlib.closing(self._steps()) as steps:
            for step in steps:
                self._after_step(step)
                if cause := self._stopping.poll():
                    return self._stop(cause)
        if cause := self._stopping.check():
            return self._stop(cause)
        self._deltas.end_version(self._progress.step)
        if self._job.checkpoint.at_end:
            self._save()
        if self._progress.step == self._first_step:
            self._reporter.say(
                "That checkpoint had finished the job, so it is only evaluated. To train, raise "
                "the job's length, choose another output_dir, or set checkpoint.resume=false."
            )
        self._evaluate()
        if cause := self._stopping.check():
            return self._stop(cause)
        return self._write_results()

    def _steps(self) -> Generator[int, None, None]:
        """Train, and yield the number of each update once it is applied."""
        trainer, progress = self._trainer, self._progress
        epoch_rows = self._dataset.rows("train")
        with contextlib.closing(self._training_batches()) as batches:
            prefetched = trainer.prefetched(batches)
            while not self._is_finished():
                trainer.begin_step(progress.step + 1)
                rows_before = self._statistics.rows
                for batch in itertools.islice(prefetched, self._job.train.accumulate):
                    self._statistics.add(trainer.backward(batch), batch.on_host.global_rows)
                    self._deltas.observe(batch.on_host)
                    epochs_ended, progress.position = divmod(batch.on_host.position, epoch_rows)
                    progress.epoch += epochs_ended
                    del batch  # This frees its device memory before the next one is prepared.
                if self._statistics.rows == rows_before:
                    break  # The data has fewer rows than when the job was saved.
                trainer.finish_step()
                progress.step += 1
                rows_trained = progress.epoch * epoch_rows + progress.position
                self._reporter.advance(progress.step, rows_trained)
                yield progress.step

    def _is_finished(self) -> bool:
        config, progress = self._job.train, self._progress
        has_all_steps = config.max_steps is not None and progress.step >= config.max_steps
        return has_all_steps or progress.epoch >= config.epochs

    def _training_batches(self) -> Generator[Batch, None, None]:
        start = self._progress.position
        for epoch in range(self._progress.epoch, self._job.train.epochs):
            yield from self._batches("train", epoch, start)
            start = 0

    def _batches(
        self, split: Split, epoch: int = 0, start: int = 0
    ) -> Generator[Batch, None, None]:
        """This rank's share of one pass over a split."""
        ranks = self._ranks
        batches = self._dataset.batches(
            split,
            rank=ranks.rank,
            world_size=ranks.size,
            start=start,
            epoch=epoch,
            pin_for=ranks.device,
        )
        with contextlib.closing(batches):
            try:
                while True:
                    asked_at = time.perf_counter()
                    if (batch := next(batches, None)) is None:
                        return
                    self._statistics.data_seconds += time.perf_counter() - asked_at
                    start = batch.position
                    yield batch
            except Exception as error:
                self._stopping.fail(error)
        yield from self._dataset.blank_batches(split, start, ranks.size)

    def _after_step(self, step: int) -> None:
        job = self._job
        chores = [
            (job.export.delta_every, lambda: self._deltas.end_version(step)),
            (job.train.log_every, self._report),
            (job.train.eval_every, self._evaluate),
            (job.checkpoint.every, self._save),
        ]
        for interval, chore in chores:
            if interval is not None and step % interval == 0:
                self._stopping.check()
                chore()

    def _stop(self, cause: signal.Signals) -> signal.Signals:
        self._save()
        self._reporter.say(
            f"Stopped by {cause.name}, with a checkpoint of step {self._progress.step:,} in "
            f"{self._job.output_dir}"
        )
        return cause

    def _report(self) -> None:
        """Report the training since the last report. A job whose loss has diverged stops here."""
        if not self._statistics.rows:
            return
        step = self._progress.step
        values = self._statistics.summary(step)
        self._say_notices()
        with together(self._ranks.group):
            self._reporter.record("train", step, values)
        self._restart_statistics()

    def _say_notices(self) -> None:
        """Show what any rank has to say of its graphs, each line once."""
        notices = self._trainer.dense.notices
        for line in dict.fromkeys(itertools.chain(*self._ranks.gather(notices))):
            self._reporter.say(line)
        notices.clear()

    def _restart_statistics(self) -> None:
        """Leave the time and the lookups until now out of the next report."""
        self._statistics = TrainingStatistics(self._trainer)

    def _evaluate(self) -> None:
        step = self._progress.step
        if self._evaluated_step == step:
            return
        self._report()
        with contextlib.closing(self._batches("eval")) as batches:
            # A signal leaves little time for the checkpoint, so it cuts the evaluation short.
            until_signal = itertools.takewhile(lambda _: not self._stopping.poll(), batches)
            metrics = self._trainer.evaluate(until_signal)
        if not self._stopping.check():
            self._evaluated_step, self._metrics = step, metrics
            self._say_notices()
            with together(self._ranks.group):
                self._reporter.record("eval", step, metrics)
        self._restart_statistics()

    def _save(self) -> None:
        progress = self._progress
        if self._saved_step == progress.step:
            return
        self._report()
        started = time.monotonic()
        saving.check_finite(self._trainer, progress.step)
        progress.version = self._deltas.end_version(progress.step)
        resume.save(self._trainer, progress)
        self._saved_step = progress.step
        warning = saving.slow_save_warning(time.monotonic() - started)
        if warning and not self._warned_of_slow_save:
            self._reporter.warn(warning)
            self._warned_of_slow_save = True
        self._restart_statistics()

    def _write_results(self) -> dict[str, Any]:
        results = {
            **self._metrics,
            "step": self._progress.step,
            "resumed_from": self._first_step or None,
            "engine": self._job.engine,
            "device": self._ranks.device.type,
            "ranks": self._ranks.size,
        }
        path = self._job.output_dir / output.RESULTS
        on_first_rank(lambda: output.write_json(path, results), self._ranks.group)
        self._reporter.say(f"Wrote {path}")
        return results
