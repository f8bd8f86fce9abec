"""The one train loop, for every engine."""

import contextlib
import dataclasses
import itertools
import json
import math
import signal
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any

import torch

from sharded_tbe.jobs.data import Batch, Dataset
from sharded_tbe.jobs.data.dataset import Split
from sharded_tbe.jobs.export.deltas import DeltaWriter
from sharded_tbe.jobs.ranks import launched_ranks
from sharded_tbe.jobs.training import resume
from sharded_tbe.jobs.training.reporting import Reporter, Silent, write_text
from sharded_tbe.jobs.training.resume import Progress
from sharded_tbe.jobs.training.trainer import Trainer


@contextlib.contextmanager
def _noting_signals(caught: list[int]) -> Iterator[None]:
    """Hold SIGTERM and Ctrl-C in `caught` instead of dying. A second Ctrl-C does interrupt."""

    def note(number: int, frame: object) -> None:
        # torchrun repeats to its ranks the Ctrl-C that they may have had from the terminal.
        if number == signal.SIGINT and caught and not launched_ranks():
            raise KeyboardInterrupt
        caught.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield
    caught.clear()


class Loop:
    """Steps, and the reports, evaluations and checkpoints that fall between them."""

    def __init__(
        self, trainer: Trainer, dataset: Dataset, reporter: Reporter | Silent, progress: Progress
    ) -> None:
        self.trainer, self.dataset, self.reporter = trainer, dataset, reporter
        self.job, self.ranks, self.progress = trainer.job, trainer.ranks, progress
        self.deltas = DeltaWriter(self.job, self.ranks, trainer.engine, trainer.model)
        if progress.step:
            self.deltas.resume(progress.version)
            reporter.say(f"Resuming from step {progress.step:,} in {self.job.output_dir}")
        self._epoch_rows = dataset.rows("train")
        self._first_step = self._saved_step = progress.step
        self._caught: list[int] = []
        self._evaluated: tuple[int, dict[str, float | None]] = (-1, {})
        self._start_window()

    def run(self) -> dict[str, Any] | signal.Signals:
        job, progress = self.job, self.progress
        with _noting_signals(self._caught), contextlib.closing(self._steps()) as steps:
            for step in steps:
                self.deltas.after_step(step)
                if step % job.train.log_every == 0:
                    self._report()
                if job.train.eval_every and step % job.train.eval_every == 0:
                    self._evaluate()
                if job.checkpoint.every and step % job.checkpoint.every == 0:
                    self._save()
                if number := self._signal():
                    self._save()
                    self.reporter.say(
                        f"Stopped by {signal.Signals(number).name}, with a checkpoint of step "
                        f"{step:,} in {job.output_dir}"
                    )
                    return signal.Signals(number)
            self.deltas.cut(progress.step)
            if job.checkpoint.at_end:
                self._save()
        if progress.step == self._first_step:
            self.reporter.say(
                "That checkpoint had finished the job, so it is only evaluated. To train, raise "
                "the job's length, choose another output_dir, or set checkpoint.resume=false."
            )
        results = {
            **self._evaluate(),
            "step": progress.step,
            "resumed_from": self._first_step or None,
            "engine": job.engine,
            "device": self.ranks.device.type,
            "ranks": self.ranks.size,
        }
        path = job.output_dir / "metrics.json"
        with self.ranks.together():
            if self.ranks.rank == 0:
                write_text(path, json.dumps(results, indent=2) + "\n")
        self.reporter.say(f"Wrote {path}")
        return results

    def _signal(self) -> int:
        """The number of a signal that any rank has caught, or 0."""
        return self.ranks.max(max(self._caught, default=0))

    def _batches(self, split: Split, epochs: range, start: int) -> Generator[Batch, None, None]:
        ranks = self.ranks
        for epoch in epochs:
            batches = self.dataset.batches(
                split,
                rank=ranks.rank,
                world_size=ranks.size,
                start=start if epoch == epochs[0] else 0,
                epoch=epoch,
                pin_for=ranks.device,
            )
            with contextlib.closing(batches):
                while True:
                    with ranks.together():  # a bad line stops the ranks that did not read it too
                        batch = next(batches, None)
                    if batch is None:
                        break
                    yield batch

    def _steps(self) -> Generator[int, None, None]:
        """Train, and yield the number of each update once it is applied."""
        config, trainer, progress = self.job.train, self.trainer, self.progress
        epochs = range(progress.epoch, config.epochs)
        with contextlib.closing(self._batches("train", epochs, progress.position)) as batches:
            queue = trainer.ahead(batches)
            while progress.step < (config.max_steps or math.inf) and progress.epoch < epochs.stop:
                trainer.begin_step(progress.step + 1)
                rows = self._rows
                for ready in itertools.islice(queue, config.accumulate):
                    self._loss += trainer.backward(ready)
                    self._rows += ready.host.global_rows
                    self.deltas.observe(ready.host)
                    ended, progress.position = divmod(ready.host.position, self._epoch_rows)
                    progress.epoch += ended
                    del ready
                if self._rows == rows:  # the data has fewer rows than when the job was saved
                    break
                trainer.finish_step()
                progress.step += 1
                rows = progress.epoch * self._epoch_rows + progress.position
                self.reporter.advance(progress.step, rows)
                yield progress.step

    def _cache_counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for stats in (module.cache_stats() for module in self.trainer.engine.modules):
            names = (field.name for field in dataclasses.fields(stats) if field.name != "tables")
            counts.update({f"cache_{name}": getattr(stats, name) for name in names})
        return counts

    def _start_window(self) -> None:
        self._loss = torch.zeros((), dtype=torch.float64, device=self.ranks.device)
        self._rows, self._counts, self._started = 0, self._cache_counts(), time.perf_counter()

    def _report(self) -> None:
        """Report the training since the last report. Only here does the host wait for a step."""
        if not self._rows:
            return
        mine = Counter({key: n - self._counts[key] for key, n in self._cache_counts().items()})
        parts = self.ranks.gather((float(self._loss), mine))
        seconds, step = time.perf_counter() - self._started, self.progress.step
        loss = sum(loss for loss, _ in parts) / self._rows
        if not math.isfinite(loss):
            raise ValueError(f"the loss is {loss} by step {step:,}; try lower learning rates")
        values = {
            "loss": loss,
            "rows_per_second": self._rows / seconds,
            "lr_factor": self.job.optimizer.schedule.factor(step),
        }
        counts: Counter[str] = Counter()
        for _, part in parts:
            counts.update(part)
        if counts["cache_unique_ids"]:
            hits = 1 - counts["cache_unique_misses"] / counts["cache_unique_ids"]
            values |= {"cache_hit_rate": hits, **counts}
        with self.ranks.together():
            self.reporter.record("train", step, values)
        self._start_window()

    def _evaluate(self) -> dict[str, float | None]:
        step = self.progress.step
        if self._evaluated[0] != step:
            self._report()
            with contextlib.closing(self._batches("eval", range(1), 0)) as batches:
                # A signal leaves little time for the checkpoint, so it cuts the evaluation short.
                until_signal = itertools.takewhile(lambda _: not self._signal(), batches)
                self._evaluated = step, self.trainer.evaluate(until_signal)
            if not self._signal():
                with self.ranks.together():
                    self.reporter.record("eval", *self._evaluated)
            self._start_window()
        return self._evaluated[1]

    def _save(self) -> None:
        if self._saved_step != self.progress.step:
            self._report()  # a job that has diverged stops here, and keeps its good checkpoints
            self.progress.version = self.deltas.cut(self.progress.step)
            resume.save(self.trainer, self.progress)
            self._saved_step = self.progress.step
            self._start_window()
